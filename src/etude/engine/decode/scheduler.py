"""Which sequences the next step computes. Nothing here touches a tensor or the model.

A request is *waiting* until the cache has room for it, and its sequence is then *running*. When
the turn ends, the sequence is *paused*: it keeps its cache until its next turn or its release.
"""

from collections import deque
from dataclasses import dataclass, field

from etude.engine.attention.tree import shared_length
from etude.engine.decode.request import Prefix, Request
from etude.engine.decode.slots import Sequence, SlotManager
from etude.episode import Episode

# A sequence, and the places in its suffix of tokens that it was given, such as a tool's result.
Chunk = tuple[Sequence, range]


@dataclass
class Schedule:
    """One step's work, in the order in which it is done. Most steps only decode."""

    prefixes: dict[Prefix, int] = field(default_factory=dict)  # to prefill, with their slots
    starting: list[Sequence] = field(default_factory=list)  # with nothing of their suffix cached
    chunks: list[list[Chunk]] = field(default_factory=list)  # to prefill, a list in each forward
    running: list[Sequence] = field(default_factory=list)  # to decode, in the order of their slots
    padding: list[int] = field(default_factory=list)  # see `SlotManager.padding`


class Scheduler:
    def __init__(self, slots: SlotManager, token_budget: int, *, pads: bool) -> None:
        """`token_budget` limits a forward of chunks. With `pads`, batches suit CUDA graphs."""
        self.waiting: deque[Request] = deque()
        self.running: list[Sequence] = []
        self.changed = True  # whether anything has arrived, ended or left since the last schedule
        self._slots, self._token_budget, self._pads = slots, token_budget, pads

    def add(self, requests: list[Request]) -> None:
        """A paused sequence resumes with what still matches of its cache. Other requests wait."""
        groups: dict[Prefix, list[Request]] = {}
        for request in requests:
            paused = self._slots.sequences.get(request.episode)
            if paused and paused.request.prefix == request.prefix:
                paused.request = request
                self._slots.truncate(paused, shared_length(paused.cached, request.suffix[:-1]))
            else:
                self._slots.free(request.episode)
                groups.setdefault(request.prefix, []).append(request)
        # A group waits side by side, so that it runs together and then frees its prefix's slot.
        self.waiting += (request for group in groups.values() for request in group)
        self.waiting.extendleft(self._slots.resize_for([*self.waiting]))
        self.changed = True

    def release(self, episode: Episode) -> None:
        self._slots.free(episode)
        self.changed = True

    def schedule(self) -> Schedule:
        schedule = Schedule()
        if self.changed:
            self._admit()
            self.running = [s for s in self._slots.sequences.values() if not s.request.done]
            self._slots.compact(self.running)
            schedule.prefixes = self._slots.take_unfilled()
            schedule.starting = [sequence for sequence in self.running if not sequence.cached]
            schedule.chunks = self._chunks()
        schedule.running = self.running
        if self._pads:
            schedule.padding = self._slots.padding(len(self.running))
        return schedule

    def update(self, draws: list[list[float]]) -> list[Request]:
        """Give each running sequence its new token, and return the requests that have ended."""
        for sequence, drawn in zip(self.running, draws, strict=True):
            sequence.cached.append(sequence.request.last_token)
            sequence.request.accept(*drawn)
        finished = [sequence.request for sequence in self.running if sequence.request.done]
        self.changed = bool(finished)
        return finished

    def _admit(self) -> None:
        """Admit requests in order. If nothing could run, preempt the newest paused sequence."""
        sequences = self._slots.sequences
        while self.waiting:
            if self._slots.allocate(self.waiting[0]):
                self.waiting.popleft()
            elif all(sequence.request.done for sequence in sequences.values()):
                self._slots.free(next(reversed(sequences)))
            else:
                break

    def _chunks(self) -> list[list[Chunk]]:
        """What each suffix lacks in the cache, except its last token, which the decode reads."""
        batches: list[list[Chunk]] = []
        size = 0
        for sequence in sorted(self.running, key=lambda sequence: sequence.prefix_slot):
            given = sequence.request.suffix[:-1]
            if span := range(len(sequence.cached), len(given)):
                if not batches or size + len(span) > self._token_budget:
                    batches.append([])
                    size = 0
                batches[-1].append((sequence, span))
                size += len(span)
                sequence.cached = given
        return batches
