"""vLLM as the sampler. Some of its samples may have been made ahead, from older weights."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from etude.engine.decode.draw import Sampling
from etude.engine.decode.request import Ending, Request
from etude.engine.decode.session import Sampler, Session, wait_for_any
from etude.engine.model.forward import Model
from etude.engine.vllm.backend import Backend, Completion, VllmJob
from etude.engine.vllm.sync import Sync
from etude.episode import Episode
from etude.errors import ScoringError
from etude.metrics import Metrics
from etude.system.signals import abandonable


class Progress(Protocol):
    step: int
    metrics: Metrics


@dataclass
class _Held:
    """Weights that vLLM has held."""

    version: int
    step: int  # the last at which they are known to have been the policy's


Started = tuple[Future[Completion], _Held]


class VllmSampler(Sampler):
    def __init__(
        self,
        policy: Model,
        backend: Backend,
        sync: Sync,
        ending: Ending,
        staleness: int,
        progress: Progress,
    ) -> None:
        """A collective. The policy must be as the run first had it, with no checkpoint loaded."""
        self._policy, self._backend, self._sync, self._ending = policy, backend, sync, ending
        self._bound, self._progress, self._mesh = staleness, progress, policy.hardware.mesh
        self._held = _Held(policy.version, 0)
        self._ahead: dict[VllmJob, Started] = {}
        self._settled = True
        with backend.awake():
            sync.send()

    @contextmanager
    def session(self, sampling: Sampling) -> Iterator[Session]:
        self._settle()
        # Where samples were made ahead, the weights that made them also serve for the rest.
        recent = not sampling.stream and self._ahead and self._age(self._held) <= self._bound
        with self._backend.awake() as woken:
            if self._sync.version != self._policy.version and not any(
                self._mesh.gather(bool(recent))
            ):
                self._send()
            elif woken:
                self._sync.check()
            with self._mesh.together(), self._backend.serving():
                yield _VllmSession(self, sampling, self._ending, self._held.version)

    def expect(self, coming: Callable[[], list[Episode]], sampling: Sampling) -> None:
        if not self._bound:
            return
        requests = [Request(episode, sampling, self._ending) for episode in coming()]
        jobs = [VllmJob.of(request, sampling) for request in requests if not request.done]
        self._settle()
        if self._sync.version is None or self._age(self._held) >= self._bound:
            self._send()
        self._ahead = dict(zip(jobs, self.start(jobs, steps_early=1), strict=True))
        self._settled = False

    def start(self, jobs: Sequence[VllmJob], steps_early: int = 0) -> list[Started]:
        """Those that were started ahead, and are still recent enough, are not started again."""
        found = {job: self._ahead.pop(job) for job in jobs if job in self._ahead}
        found = {
            j: one for j, one in found.items() if self._age(one[1]) + steps_early <= self._bound
        }
        missing = [*dict.fromkeys(job for job in jobs if job not in found)]
        for job, future in zip(missing, self._backend.start(missing), strict=True):
            found[job] = future, self._held
        return [found[job] for job in jobs]

    def accept(self, request: Request, started: Started, sampling: Sampling) -> None:
        completion, held = started[0].result(), started[1]
        request.version = held.version
        if not sampling.stream:
            self._progress.metrics.add("sampling/staleness", self._age(held))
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

    def _settle(self) -> None:
        """Wait for every rank's samples, so that weights never change under one."""
        if self._held.version == self._policy.version:
            self._held.step = self._progress.step
        if not self._settled:
            self._settled = True
            with self._mesh.together(), self._backend.serving(), abandonable():
                for future, _ in self._ahead.values():
                    future.result()

    def _age(self, held: _Held) -> int:
        return self._progress.step - held.step

    def _send(self) -> None:
        run = self._progress
        with run.metrics.timing("sync"):
            difference = self._sync.send()
        run.metrics.add("sampling/sync_difference", difference)
        self._held = _Held(self._policy.version, run.step)


class _VllmSession(Session):
    """Between turns, an episode's keys and values are in vLLM's prefix cache."""

    def __init__(
        self, sampler: VllmSampler, sampling: Sampling, ending: Ending, version: int
    ) -> None:
        super().__init__(sampling, ending, version)
        self._sampler = sampler
        self._running: dict[Request, Started] = {}

    def _work(self, new: list[Request], awaited: Collection[Future[Any]]) -> list[Request]:
        jobs = [VllmJob.of(request, self.sampling) for request in new]
        self._running |= zip(new, self._sampler.start(jobs), strict=True)
        wait_for_any([*awaited, *(future for future, _ in self._running.values())])
        finished = [request for request, (future, _) in self._running.items() if future.done()]
        for request in finished:
            self._sampler.accept(request, self._running.pop(request), self.sampling)
        return finished
