"""vLLM as the sampler. It may prefetch the next step's samples, from this step's weights."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from etude.engine.decode.params import SamplingParams, StopCriteria
from etude.engine.decode.request import Request
from etude.engine.decode.session import Sampler, Session, wait_for_any
from etude.engine.model.forward import Model
from etude.engine.vllm.backend import Backend, Completion, VllmJob
from etude.engine.vllm.sync import WeightSync
from etude.episode import Episode
from etude.errors import ScoringError
from etude.metrics import Metrics
from etude.system.signals import abandonable


class Progress(Protocol):
    """The run's present step, and that step's metrics."""

    step: int
    metrics: Metrics


@dataclass
class _WeightVersion:
    """One set of weights that was sent to vLLM."""

    version: int
    step: int  # the last at which they are known to have been the policy's


Started = tuple[Future[Completion], _WeightVersion]


class VllmSampler(Sampler):
    def __init__(
        self,
        policy: Model,
        backend: Backend,
        sync: WeightSync,
        stop: StopCriteria,
        max_staleness: int,
        progress: Progress,
    ) -> None:
        """A collective. The policy must be as the run first had it, with no checkpoint loaded."""
        self._policy, self._backend, self._sync, self._stop = policy, backend, sync, stop
        self._max_staleness, self._progress = max_staleness, progress
        self._mesh = policy.hardware.mesh
        self._weights = _WeightVersion(policy.version, 0)  # those that vLLM has
        self._prefetched: dict[VllmJob, Started] = {}
        self._prefetching = False
        with backend.awake():
            sync.send()

    @contextmanager
    def session(self, sampling: SamplingParams) -> Iterator[Session]:
        self._finish_prefetch()
        # In training, the weights that drew the prefetched samples also draw the rest of the step.
        fresh_enough = self._staleness(self._weights) <= self._max_staleness
        keeps_weights = bool(self._prefetched) and fresh_enough and not sampling.stream
        with self._backend.awake() as woken:
            outdated = self._sync.version != self._policy.version
            if outdated and not any(self._mesh.gather(keeps_weights)):
                self._send_weights()
            elif woken:
                self._sync.check()
            with self._mesh.together(), self._backend.serving():
                yield _VllmSession(self, sampling, self._stop, self._weights.version)

    def prefetch(self, coming: Callable[[], list[Episode]], sampling: SamplingParams) -> None:
        if not self._max_staleness:
            return
        requests = [Request(episode, sampling, self._stop) for episode in coming()]
        jobs = [VllmJob.of(request, sampling) for request in requests if not request.done]
        self._finish_prefetch()
        if self._sync.version is None or self._staleness(self._weights) >= self._max_staleness:
            self._send_weights()
        self._prefetched = dict(zip(jobs, self.start(jobs, steps_early=1), strict=True))
        self._prefetching = True

    def start(self, jobs: Sequence[VllmJob], steps_early: int = 0) -> list[Started]:
        """Start the jobs, but for those that were prefetched and will not be too stale."""
        allowed = self._max_staleness - steps_early
        found = {job: self._prefetched.pop(job) for job in jobs if job in self._prefetched}
        found = {job: one for job, one in found.items() if self._staleness(one[1]) <= allowed}
        missing = [*dict.fromkeys(job for job in jobs if job not in found)]
        for job, future in zip(missing, self._backend.start(missing), strict=True):
            found[job] = future, self._weights
        return [found[job] for job in jobs]

    def accept(self, request: Request, started: Started, sampling: SamplingParams) -> None:
        """Append a finished job's tokens to its episode, up to where the turn ends."""
        completion, weights = started[0].result(), started[1]
        request.version = weights.version
        if not sampling.stream:
            self._progress.metrics.add("sampling/staleness", self._staleness(weights))
        rows = completion.tokens, completion.logprobs, completion.entropies, completion.kept
        for token, logprob, entropy, kept in zip(*rows, strict=True):
            if token >= self._policy.head.vocabulary:
                raise ScoringError(f"vllm sampled the id {token}, which the tokenizer lacks.")
            request.accept(token, logprob, entropy, *kept)
            if request.done:
                return
        raise ScoringError(
            f"vllm cut a sample off after {request.drawn} of {request.limit} tokens, with no end "
            "token. It was aborted, or vLLM has a length limit of its own."
        )

    def _finish_prefetch(self) -> None:
        """Wait for every rank's prefetched samples, so that weights never change during one."""
        if self._weights.version == self._policy.version:  # a step with no update ages nothing
            self._weights.step = self._progress.step
        if self._prefetching:
            self._prefetching = False
            with self._mesh.together(), self._backend.serving(), abandonable():
                for future, _ in self._prefetched.values():
                    future.result()

    def _staleness(self, weights: _WeightVersion) -> int:
        return self._progress.step - weights.step

    def _send_weights(self) -> None:
        metrics = self._progress.metrics
        with metrics.timing("sync"):
            metrics.add("sampling/sync_difference", self._sync.send())
        self._weights = _WeightVersion(self._policy.version, self._progress.step)


class _VllmSession(Session):
    """Between turns, an episode's keys and values are in vLLM's prefix cache."""

    def __init__(
        self, sampler: VllmSampler, sampling: SamplingParams, stop: StopCriteria, version: int
    ) -> None:
        super().__init__(sampling, stop, version)
        self._sampler = sampler
        self._running: dict[Request, Started] = {}

    def _step(self, new: list[Request], awaited: Collection[Future[Any]]) -> list[Request]:
        jobs = [VllmJob.of(request, self.sampling) for request in new]
        self._running |= zip(new, self._sampler.start(jobs), strict=True)
        wait_for_any([*awaited, *(future for future, _ in self._running.values())])
        finished = [request for request, (future, _) in self._running.items() if future.done()]
        for request in finished:
            self._sampler.accept(request, self._running.pop(request), self.sampling)
        return finished
