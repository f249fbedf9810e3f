"""Play episodes side by side in one session of the sampler, each as fast as it can go."""

import re
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from etude.data.chat.replies import THINK_CLOSE, THINK_OPEN
from etude.data.chat.template import Template
from etude.engine.decode.params import SamplingParams
from etude.engine.decode.session import Sampler, Session
from etude.episode import Episode, Group, Task
from etude.rollouts.rollout import EpisodeLoop, Generate, Rollout

_THINK_TAG = re.compile(f"{THINK_OPEN}|{THINK_CLOSE}")


@dataclass
class EpisodeRunner:
    sampler: Sampler
    template: Template
    rollout: Rollout = field(default_factory=Rollout)

    def play(
        self, episodes: Sequence[Episode], sampling: SamplingParams, rollout: Rollout | None = None
    ) -> float:
        """Play each episode to its end. Returns the seconds for which the sampler only waited.

        Every rank calls it, as a sharded model's sampler gathers its weights at the start.
        """
        rollout, idle = rollout or self.rollout, 0.0
        with self.sampler.session(sampling) as session, ExitStack() as stack:
            loops = {e: stack.enter_context(closing(rollout.run(e, sampling))) for e in episodes}
            episode_loops = _EpisodeLoops(session, loops, rollout)
            while episode_loops.schedule():
                started, busy = time.perf_counter(), session.busy
                for episode in session.advance(episode_loops.awaited):
                    episode.text = reply_text(self.template, episode)
                    episode_loops.resume(episode)
                idle += 0 if busy else time.perf_counter() - started
        return idle


class _EpisodeLoops:
    """Each episode is unstarted, waiting for a future, ready to generate, generating, or over."""

    def __init__(
        self, session: Session, loops: dict[Episode, EpisodeLoop[None]], rollout: Rollout
    ) -> None:
        self._session, self._loops, self._lockstep = session, loops, rollout.lockstep
        self._unstarted, self._free_slots = deque(loops), rollout.concurrency or len(loops)
        self._waiting: dict[Episode, Future[Any]] = {}
        self._ready: dict[Episode, Generate] = {}

    def resume(self, episode: Episode) -> None:
        """Run its loop up to the next thing that it waits for."""
        match next(self._loops[episode], None):
            case Generate() as request:
                self._ready[episode] = request
            case Future() as future:
                self._waiting[episode] = future
            case None:
                self._session.release(episode)
                self._free_slots += 1

    @property
    def awaited(self) -> list[Future[Any]]:
        """The futures whose end would let an episode go on."""
        futures = [*self._waiting.values()]
        if not self._lockstep:
            return futures
        return [] if self._session.busy else [f for f in futures if not f.done()] or futures

    def schedule(self) -> bool:
        """Resume or start every episode that can go on. Returns whether any is unfinished."""
        # In lockstep nothing may depend on which future was first, so all move or none does.
        done = [episode for episode, future in self._waiting.items() if future.done()]
        if self._lockstep and (self._session.busy or len(done) < len(self._waiting)):
            return True
        for episode in done:
            del self._waiting[episode]
            self.resume(episode)
        while self._unstarted and self._free_slots:
            self._free_slots -= 1
            self.resume(self._unstarted.popleft())
        if self._ready and not (self._lockstep and self._waiting):
            for episode in filter(self._ready.__contains__, self._loops):
                request = self._ready.pop(episode)
                self._session.submit(episode, request.limit, request.complete)
        return bool(self._session.busy or self._waiting)


def new_groups(tasks: Sequence[Task], size: int) -> list[Group]:
    return [[Episode(task, sample) for sample in range(size)] for task in tasks]


def reply_text(template: Template, episode: Episode) -> str:
    """The policy's text since the last message to it, which is all that a verifier may credit."""
    text, gap, bare = episode.task.opening, "", replace(episode.task, opening="")
    for turn in episode.turns:
        ids = episode.completion_ids[turn.tokens.start : turn.tokens.stop]
        if turn.by_policy:
            text += gap + template.decode(bare, ids)
            gap = "\n" * (ids[-1] in template.stop_ids)
        elif turn.messages:
            text, gap = turn.opening, ""
        else:  # a method may end the thinking itself, and the answer must still follow it
            text += "".join(_THINK_TAG.findall(template.decode(bare, ids)))
    return text
