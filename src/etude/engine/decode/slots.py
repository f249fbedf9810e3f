"""Which slots of the KV cache each sequence has. It stands where vLLM has a block manager.

A slot has room for the longest turn of any request. Each sequence has one for its suffix, and
shares one for its prefix with the sequences that have the same prefix.
"""

from collections import Counter
from dataclasses import astuple, dataclass, field

from etude.engine.attention.kv_cache import CacheShape, KVCache
from etude.engine.decode.request import Prefix, Request
from etude.episode import Episode

_GROWTH = 1.25  # so that the cache is not copied for every sequence that gets longer


@dataclass(eq=False)
class Sequence:
    """An episode that has room in the cache. It lasts from one turn's request to the next."""

    request: Request
    prefix_slot: int
    slot: int = -1  # of its suffix, which `compact` assigns
    group_index: int = 0  # its number among the running sequences of its prefix
    first_position: int = 0  # the rotary position of its suffix, which images may have shifted
    cached: list[int] = field(default_factory=list)  # the suffix's tokens that the cache holds


class SlotManager:
    def __init__(self, cache: KVCache, kv_budget: int, max_sequences: int, state: int) -> None:
        """`kv_budget` is in tokens, and a slot's recurrent states take the room of `state`."""
        self.sequences: dict[Episode, Sequence] = {}  # in the order of their admission
        self._cache, self._kv_budget = cache, kv_budget
        self._max_sequences, self._state = max_sequences, state
        self._prefix_slots: dict[Prefix, int] = {}
        self._unfilled: set[Prefix] = set()

    def allocate(self, request: Request) -> bool:
        """Make the request a sequence, and return whether there was room."""
        if len(self.sequences) >= self._cache.shape.slots:
            return False
        if request.prefix not in self._prefix_slots:
            used = {sequence.prefix_slot for sequence in self.sequences.values()}
            if not (free := {*range(self._cache.shape.prefix_slots)} - used):
                return False
            self._prefix_slots = {p: slot for p, slot in self._prefix_slots.items() if slot in used}
            self._prefix_slots[request.prefix] = min(free)
            self._unfilled.add(request.prefix)
        self.sequences[request.episode] = Sequence(request, self._prefix_slots[request.prefix])
        return True

    def free(self, episode: Episode) -> None:
        self.sequences.pop(episode, None)

    def take_unfilled(self) -> dict[Prefix, int]:
        """The prefixes that have been given a slot since the last call, with their slots."""
        unfilled, self._unfilled = self._unfilled, set()
        return {prefix: slot for prefix, slot in self._prefix_slots.items() if prefix in unfilled}

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Forget the cached tokens past `length`; or all, as a recurrent state cannot go back."""
        if length < len(sequence.cached):
            del sequence.cached[0 if self._cache.states else length :]

    def compact(self, running: list[Sequence]) -> None:
        """Move these into the first slots and sort them by slot, as a decode step expects."""
        paused = [sequence for sequence in self.sequences.values() if sequence.request.done]
        moves = _assign(running, range(len(running)))
        moves += _assign(paused, range(len(running), self._cache.shape.slots))
        self._cache.move(moves)
        running.sort(key=lambda sequence: sequence.slot)
        group_sizes: Counter[int] = Counter()
        for sequence in running:
            sequence.group_index = group_sizes[sequence.prefix_slot]
            group_sizes[sequence.prefix_slot] += 1

    def padding(self, running: int) -> list[int]:
        """For each row that pads a batch to a CUDA graph's size, where in its slot it may write.

        Such a row writes a key like any other, so it must write past a paused sequence's tokens.
        """
        shape = self._cache.shape
        batch_size = shape.slots
        while batch_size >= 64 and batch_size // 2 >= running:
            batch_size //= 2
        lengths = [0] * shape.slots
        for sequence in self.sequences.values():
            self.truncate(sequence, shape.suffix_tokens - 1)
            lengths[sequence.slot] = len(sequence.cached)
        return lengths[running:batch_size]

    def resize_for(self, waiting: list[Request]) -> list[Request]:
        """Reshape the cache if it is too small for its sequences and these requests.

        Longer slots may mean fewer. Paused sequences are then evicted first, and the requests of
        any running ones that are evicted too are returned.
        """
        shape = self._plan([sequence.request for sequence in self.sequences.values()] + waiting)
        if all(a <= b for a, b in zip(astuple(shape), astuple(self._cache.shape), strict=True)):
            return []
        kept: list[Sequence] = []
        evicted: list[Request] = []
        renumbered: dict[int, int] = {}  # the new slot of each prefix that stays, by its old one
        for sequence in sorted(self.sequences.values(), key=lambda each: each.request.done):
            prefix_fits = sequence.prefix_slot in renumbered or len(renumbered) < shape.prefix_slots
            if prefix_fits and len(kept) < shape.slots:
                kept.append(sequence)
                renumbered.setdefault(sequence.prefix_slot, len(renumbered))
            elif not sequence.request.done:
                evicted.append(sequence.request)
        self._cache.resize(shape, [*renumbered], [sequence.slot for sequence in kept])
        for slot, sequence in enumerate(kept):
            sequence.slot, sequence.prefix_slot = slot, renumbered[sequence.prefix_slot]
        self.sequences = {sequence.request.episode: sequence for sequence in kept}
        self._prefix_slots = {sequence.request.prefix: sequence.prefix_slot for sequence in kept}
        return evicted

    def _plan(self, requests: list[Request]) -> CacheShape:
        """The shape with as many slots as fit the budget, each long enough for any request."""
        groups, old = Counter(request.prefix for request in requests), self._cache.shape
        prefix_tokens = _grown(old.prefix_tokens, max(1, max(map(len, groups))))
        longest = max(len(r.prompt) - len(r.prefix) - 1 + r.limit for r in requests)
        suffix_tokens = _grown(old.suffix_tokens, longest)
        mean_group = len(requests) // len(groups)

        def prefix_slots(slots: int) -> int:
            # Twice what full groups need, as a prefix stays until its last sequence has ended.
            return min(len(groups), slots, 2 * -(-slots // mean_group))

        def tokens(slots: int) -> int:
            of_prefixes = prefix_slots(slots) * (prefix_tokens + self._state)
            return of_prefixes + slots * (suffix_tokens + self._state)

        slots = min(len(requests), self._max_sequences)
        while slots > 1 and tokens(slots) > self._kv_budget:
            slots -= 1
        group_size = min(slots, max(groups.values()))
        return CacheShape(prefix_slots(slots), prefix_tokens, slots, suffix_tokens, group_size)


def _grown(old: int, needed: int) -> int:
    return old if needed <= old else max(needed, int(old * _GROWTH))


def _assign(sequences: list[Sequence], slots: range) -> list[tuple[int, int, int]]:
    """Give each sequence one of the slots, and return the (source, target, tokens) to copy."""
    taken = {sequence.slot for sequence in sequences}
    free, moves = (slot for slot in slots if slot not in taken), []
    for sequence in sequences:
        if sequence.slot not in slots:
            source, sequence.slot = sequence.slot, next(free)
            if source >= 0:
                moves.append((source, sequence.slot, len(sequence.cached)))
    return moves
