"""vLLM as the sampler."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Protocol

from etude.engine.decode.params import SamplingParams, StopCriteria
from etude.engine.decode.request import Request
from etude.engine.decode.session import Sampler, Session, wait_for_any
from etude.engine.model.forward import Model
from etude.engine.vllm.backend import Backend, Completion, VllmJob
from etude.engine.vllm.sync import WeightSync
from etude.errors import ScoringError
from etude.metrics import Metrics


class Progress(Protocol):
    """The run's present step, and that step's metrics."""

    step: int
    metrics: Metrics


class VllmSampler(Sampler):
    def __init__(
        self,
        policy: Model,
        backend: Backend,
        sync: WeightSync,
        stop: StopCriteria,
        progress: Progress,
    ) -> None:
        """A collective. The policy must be as the run first had it, with no checkpoint loaded."""
        self._policy, self._backend, self._sync, self._stop = policy, backend, sync, stop
        self._progress, self._mesh = progress, policy.hardware.mesh
        with backend.awake():
            sync.send()

    @contextmanager
    def session(
        self, sampling: SamplingParams, earlier: Session | None = None
    ) -> Iterator[Session]:
        with self._backend.awake() as woken:
            if self._sync.version != self._policy.version:
                self._send_weights()
            elif woken:
                self._sync.check()
            with self._mesh.together(), self._backend.serving():
                session = _VllmSession(self, sampling, self._stop, self._policy.version)
                if earlier:
                    session.take_over(earlier)
                yield session

    def start(self, jobs: Sequence[VllmJob]) -> list[Future[Completion]]:
        return self._backend.start(jobs)

    def accept(self, request: Request, completion: Completion) -> None:
        """Append a finished job's tokens to its episode, up to where the turn ends."""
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

    def _send_weights(self) -> None:
        metrics = self._progress.metrics
        with metrics.timing("sync"):
            metrics.add("sampling/sync_difference", self._sync.send())
        if self._sync.share is not None:
            metrics.add("sampling/sync_bytes", self._sync.share)


class _VllmSession(Session):
    """Between turns, an episode's keys and values are in vLLM's prefix cache."""

    def __init__(
        self, sampler: VllmSampler, sampling: SamplingParams, stop: StopCriteria, version: int
    ) -> None:
        super().__init__(sampling, stop, version)
        self._sampler = sampler
        self._running: dict[Request, Future[Completion]] = {}

    def _step(self, new: list[Request], awaited: Collection[Future[Any]]) -> list[Request]:
        jobs = [VllmJob.of(request, self.sampling) for request in new]
        self._running |= zip(new, self._sampler.start(jobs), strict=True)
        wait_for_any([*awaited, *self._running.values()])
        finished = [request for request, future in self._running.items() if future.done()]
        for request in finished:
            self._sampler.accept(request, self._running.pop(request).result())
        return finished
