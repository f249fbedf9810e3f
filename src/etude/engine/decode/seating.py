"""Which episode has which row of the sampler's cache.

A row is live while its turn is being sampled, and waits between turns with its keys and values.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field

from etude.engine.attention.kv_cache import CacheShape, KVCache
from etude.engine.attention.tree import shared_length
from etude.engine.decode.request import Request
from etude.episode import Episode

Prompt = tuple[int, ...]

_GROWTH = 1.25  # so that the cache is not copied for every row that gets longer


@dataclass(eq=False)
class Row:
    request: Request
    slot: int  # its prompt's place in the cache
    place: int | None = None  # its own, once it has one
    seat: int = 0  # its number among the live rows of that prompt
    start: int = 0  # the rotary position of its first token, which images may have moved
    held: list[int] = field(default_factory=list)  # the first of the request's `own` tokens


def plan_cache(
    requests: Sequence[Request], kv_budget: int, max_rows: int, state: int, old: CacheShape
) -> CacheShape:
    """As many rows as fit in `kv_budget` tokens at the end of the longest turn.

    A row's or a prompt's recurrent states take the room of `state` tokens.
    """
    sharing = Counter(request.shared for request in requests)
    prompt_tokens = _grown(old.prompt_tokens, max(1, max(map(len, sharing))))
    longest = max(len(r.prompt) - len(r.shared) - 1 + r.limit for r in requests)
    row_tokens = _grown(old.row_tokens, longest)
    per_prompt = len(requests) // len(sharing)

    def prompts(rows: int) -> int:
        # Twice what full groups need, as a group's last row holds on to its prompt.
        return min(len(sharing), rows, 2 * -(-rows // per_prompt))

    def size(rows: int) -> int:
        return rows * (row_tokens + state) + prompts(rows) * (prompt_tokens + state)

    rows = min(len(requests), max_rows)
    while rows > 1 and size(rows) > kv_budget:
        rows -= 1
    return CacheShape(
        prompts(rows), prompt_tokens, rows, row_tokens, min(rows, max(sharing.values()))
    )


def _grown(old: int, needed: int) -> int:
    return old if needed <= old else max(needed, int(old * _GROWTH))


class Seating:
    def __init__(self, kv_budget: int, max_rows: int, state: int = 0) -> None:
        self.cache = KVCache(CacheShape(0, 0, 0, 0, 0))
        self.rows: dict[Episode, Row] = {}
        self.live: list[Row] = []  # which fill the first places of the cache, in this order
        self._limits = kv_budget, max_rows, state
        self._queue: deque[Request] = deque()  # those that have no row
        self._slots: dict[Prompt, int] = {}
        self._unread: set[Prompt] = set()  # those with a slot that is yet to be filled

    def add(self, requests: Sequence[Request]) -> None:
        new: dict[Prompt, list[Request]] = {}
        for request in requests:
            row = self.rows.get(request.episode)
            if row and row.request.shared == request.shared:
                row.request = request
                self.rewind(row, shared_length(row.held, request.own[:-1]))
            else:
                self.release(request.episode)
                new.setdefault(request.shared, []).append(request)
        # Rows of one prompt queue side by side, so that its slot is freed when they are done.
        self._queue += (request for group in new.values() for request in group)
        everyone = [*(row.request for row in self.rows.values()), *self._queue]
        shape = plan_cache(everyone, *self._limits, old := self.cache.shape)
        if any(needed > size for needed, size in zip(astuple(shape), astuple(old), strict=True)):
            self._resize(shape)

    def rewind(self, row: Row, length: int) -> None:
        """A recurrent state cannot go back, so it starts again from its prompt's."""
        if length < len(row.held):
            del row.held[0 if self.cache.states else length :]

    def release(self, episode: Episode) -> None:
        self.rows.pop(episode, None)

    def arrange(self) -> dict[Prompt, int]:
        """Seat all that there is room for. Returns the prompts to read in, with their slots."""
        self._admit()
        # Rather than do nothing, give up the cache of rows that wait.
        while self._queue and self.rows and all(row.request.done for row in self.rows.values()):
            self.rows.popitem()
            self._admit()
        self.live = [row for row in self.rows.values() if not row.request.done]
        waiting = [row for row in self.rows.values() if row.request.done]
        moves = _placed(self.live, range(len(self.live)))
        moves += _placed(waiting, range(len(self.live), self.cache.shape.rows))
        self.cache.move_rows(moves)
        self.live.sort(key=lambda row: row.place or 0)
        seats: Counter[int] = Counter()
        for row in self.live:
            row.seat = seats[row.slot]
            seats[row.slot] += 1
        unread, self._unread = self._unread, set()
        return {prompt: slot for prompt, slot in self._slots.items() if prompt in unread}

    def _admit(self) -> None:
        shape = self.cache.shape
        while self._queue and len(self.rows) < shape.rows:
            if (prompt := self._queue[0].shared) not in self._slots:
                used = {row.slot for row in self.rows.values()}
                if not (free := {*range(shape.prompts)} - used):
                    break
                self._slots = {old: slot for old, slot in self._slots.items() if slot in used}
                self._slots[prompt] = min(free)
                self._unread.add(prompt)
            request = self._queue.popleft()
            self.rows[request.episode] = Row(request, self._slots[prompt])

    def _resize(self, shape: CacheShape) -> None:
        """Rows that no longer fit lose their keys and values, the waiting ones first."""
        kept: list[Row] = []
        slots: dict[int, int] = {}
        for row in sorted(self.rows.values(), key=lambda row: row.request.done):
            if len(kept) < shape.rows and (row.slot in slots or len(slots) < shape.prompts):
                kept.append(row)
                slots.setdefault(row.slot, len(slots))
            elif not row.request.done:
                self._queue.appendleft(row.request)
        self.cache = self.cache.resized(shape, [*slots], [row.place or 0 for row in kept])
        for place, row in enumerate(kept):
            row.place, row.slot = place, slots[row.slot]
        self.rows = {row.request.episode: row for row in kept}
        self._slots = {row.request.shared: row.slot for row in kept}


def _placed(rows: Sequence[Row], places: range) -> list[tuple[int, int, int]]:
    """Give each row one of the places. Returns the (source, target, tokens) to copy."""
    taken = {row.place for row in rows}
    free, moves = (place for place in places if place not in taken), []
    for row in rows:
        if row.place is None or row.place not in places:
            source, row.place = row.place, next(free)
            moves += [] if source is None else [(source, row.place, len(row.held))]
    return moves
