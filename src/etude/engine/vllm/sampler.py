"""vLLM as the sampler."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from etude.engine.decode.params import SamplingParams, StopCriteria
from etude.engine.decode.request import Request
from etude.engine.decode.session import Sampler, Session
from etude.engine.model.forward import Model
from etude.engine.vllm.backend import Backend, Chunk, VllmJob, VllmPlan
from etude.engine.vllm.sync import WeightSync
from etude.episode import Episode
from etude.errors import ScoringError
from etude.metrics import Metrics
from etude.system.threads import settle


class Progress(Protocol):
    metrics: Metrics  # of the step that is under way


class VllmSampler(Sampler):
    def __init__(
        self,
        policy: Model,
        plan: VllmPlan,
        backend: Backend,
        sync: WeightSync,
        stop: StopCriteria,
        progress: Progress,
    ) -> None:
        """A collective. The policy must be as the run first had it, with no checkpoint loaded."""
        self._policy, self._backend, self._sync, self._stop = policy, backend, sync, stop
        self._plan, self._progress, self.remote = plan, progress, backend.shared
        with backend.awake():
            sync.send()

    @contextmanager
    def session(
        self, sampling: SamplingParams, earlier: Session | None = None
    ) -> Iterator[Session]:
        """An `earlier` session's requests are still in vLLM, so that session itself goes on."""
        version, metrics = self._policy.version, self._progress.metrics
        session = earlier or _VllmSession(sampling, self._stop, version, self._plan, self._backend)
        session.sampling, session.version = sampling, version
        with self._backend.awake() as woken:
            if woken or self._sync.version != version:
                with metrics.timing("sync"):
                    metrics.add("sampling/sync_difference", self._sync.send())
                if self._sync.share is not None:
                    metrics.add("sampling/sync_bytes", self._sync.share)
            with self._policy.hardware.mesh.together(), self._backend.serving():
                yield session


@dataclass
class _Running:
    job: VllmJob
    start: int  # the number of its first token in the episode
    abort: Callable[[], None]


@dataclass(eq=False)
class _VllmSession(Session):
    """Between turns, an episode's keys and values are in vLLM's prefix cache."""

    plan: VllmPlan
    backend: Backend
    _name: object = field(default_factory=object)
    _running: dict[Request, _Running] = field(default_factory=dict)
    _arrived: deque[tuple[Request, Chunk | BaseException]] = field(default_factory=deque)
    _arrival: Future[None] = field(default_factory=Future)

    def advance(self, awaited: Collection[Future[Any]] = ()) -> list[Episode]:
        return [] if not self.busy and self.backend.assist() else super().advance(awaited)

    def _step(self, new: list[Request], awaited: Collection[Future[Any]]) -> list[Request]:
        for request in new:
            self._start(request)
        self._arrival, ended = Future(), []
        if not self._arrived:
            self.backend.wait([*awaited, self._arrival])
        for _ in range(len(self._arrived)):
            request, chunk = self._arrived.popleft()
            if isinstance(chunk, BaseException):
                raise chunk
            self._accept(request, chunk)
            if chunk.finish and self._finish(request, chunk):
                ended.append(request)
        return ended

    def _start(self, request: Request) -> None:
        episode = request.episode
        job = VllmJob.of(request, self.sampling, (self._name, episode.task.position))
        abort = self.backend.start(job, partial(self._receive, request))
        self._running[request] = _Running(job, len(episode.completion_ids), abort)

    def _receive(self, request: Request, chunk: Chunk | BaseException) -> None:
        self._arrived.append((request, chunk))
        settle(self._arrival, None)

    def _accept(self, request: Request, chunk: Chunk) -> None:
        """Append the tokens to their episode, up to where the turn ends."""
        job = self._running[request].job
        if chunk.prompt and [*chunk.prompt] != [*map(int, job.prompt)]:
            raise ScoringError(
                f"{request.episode.task.origin}: vLLM made other tokens of the row's images than "
                f"etude did, {len(chunk.prompt):,} with the prompt against {len(job.prompt):,}. "
                "Set its mm_processor_kwargs to match data.images, or remove sample.engine."
            )
        request.version = chunk.version
        for row in () if request.done else self.plan.rows(job.sampling, chunk):
            if row[0] >= self.plan.source.vocabulary:
                raise ScoringError(f"vllm sampled the id {row[0]}, which the tokenizer lacks.")
            request.accept(*row)
            if request.done:
                if not chunk.finish:
                    self._running[request].abort()
                return

    def _finish(self, request: Request, last: Chunk) -> bool:
        """Record what vLLM tells only at a job's end. Returns whether the turn has ended too."""
        start, sampled = self._running.pop(request).start, request.episode.sampled
        count = len(sampled.versions) - start
        for version, first in last.spans:
            sampled.versions[start + first :] = [version] * (count - first)
        if self.plan.routed and last.routes is not None:
            routes = last.routes[:count, [*self.plan.routed]].astype(np.int16)
            sampled.routes.update(enumerate((route.tobytes() for route in routes), start))
        if not request.done:
            if last.finish != "abort":
                raise ScoringError(
                    f"vllm cut a sample off after {request.drawn} of {request.limit} tokens, with "
                    "no end token. vLLM has a length limit of its own."
                )
            self._start(request)
        return request.done
