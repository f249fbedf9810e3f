"""Extend episodes with vLLM's tokens, some of which may have been sampled ahead."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from etude.engine import ranks
from etude.engine.decode.draw import Sampling
from etude.engine.decode.request import Request
from etude.engine.model.forward import Model
from etude.engine.vllm.backend import Backend, Completion, Dialect, VllmJob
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


class VllmSampler:
    run: Progress  # set once there is one

    def __init__(
        self,
        policy: Model,
        backend: Backend,
        sync: Sync,
        dialect: Dialect,
        context: int | None,
        complete: Callable[[Episode], bool] | None,
        staleness: int,
    ) -> None:
        """A collective. The policy must be as the run first had it, with no checkpoint loaded."""
        self._policy, self._backend, self._sync, self._dialect = policy, backend, sync, dialect
        self._context, self._complete, self._bound = context, complete, staleness
        self._held = _Held(policy.version, 0)
        self._ready: dict[VllmJob, tuple[Completion, _Held]] = {}
        self._pending: tuple[list[VllmJob], Future[list[Completion]]] | None = None
        self._thread = ThreadPoolExecutor(1)
        with backend.awake():
            sync.send()

    def extend(self, episodes: Sequence[Episode], sampling: Sampling) -> None:
        """Sample each episode on from where it stands. Every rank calls this in step."""
        jobs = self._jobs(episodes, sampling)
        self._settle()
        found = {job: self._ready.pop(job) for _, job in jobs if job in self._ready}
        found = {job: one for job, one in found.items() if self._age(one[1]) <= self._bound}
        missing = [*dict.fromkeys(job for _, job in jobs if job not in found)]
        if any(ranks.gather(bool(missing))):
            with self._backend.awake() as woken:
                if self._sync.version != self._policy.version:
                    self._send()
                elif woken:
                    self._sync.check()
                with ranks.together():
                    for job, one in zip(missing, self._backend.generate(missing), strict=True):
                        found[job] = one, self._held
        with ranks.together():
            for request, job in jobs:
                self._accept(request, *found[job])
                if not sampling.stream:
                    self.run.metrics.add("sampling/staleness", self._age(found[job][1]))

    def begin(self, episodes: Sequence[Episode], sampling: Sampling) -> None:
        """Have a server start on what `extend` will be asked next step. Also called in step."""
        jobs = [job for _, job in self._jobs(episodes, sampling)]
        self._settle()
        if self._sync.version is None or self._age(self._held) >= self._bound:
            self._send()
        self._ready = {
            job: one
            for job in jobs
            if (one := self._ready.get(job)) and self._age(one[1]) < self._bound
        }
        due = [job for job in jobs if job not in self._ready]
        self._pending = due, self._thread.submit(self._backend.generate, due)

    def _jobs(
        self, episodes: Sequence[Episode], sampling: Sampling
    ) -> list[tuple[Request, VllmJob]]:
        limits = self._dialect.stop_ids, self._context, self._complete
        requests = [Request(episode, sampling, *limits) for episode in episodes]
        return [
            (request, VllmJob.of(request, sampling)) for request in requests if not request.done
        ]

    def _settle(self) -> None:
        """Wait for every rank's samples, so that weights never change under one."""
        if self._held.version == self._policy.version:
            self._held.step = self.run.step
        if self._pending:
            (jobs, future), self._pending = self._pending, None
            with ranks.together(), abandonable():
                for job, completion in zip(jobs, future.result(), strict=True):
                    self._ready[job] = completion, self._held

    def _age(self, held: _Held) -> int:
        return self.run.step - held.step

    def _send(self) -> None:
        with self.run.metrics.timing("sync"):
            difference = self._sync.send()
        self.run.metrics.add("sampling/sync_difference", difference)
        self._held = _Held(self._policy.version, self.run.step)

    def _accept(self, request: Request, completion: Completion, held: _Held) -> None:
        if not request.episode.token_count:
            request.episode.policy_version = held.version
        rows = completion.tokens, completion.logprobs, completion.entropies, completion.kept
        for token, logprob, entropy, kept in zip(*rows, strict=True):
            if token >= self._dialect.vocabulary:
                raise ScoringError(f"vllm sampled the id {token}, which the tokenizer lacks.")
            request.accept(token, logprob, entropy, *kept)
            if request.done:
                return
        raise ScoringError(
            f"vllm cut a sample off after {request.drawn} of {request.limit} tokens, with no end "
            "token. It was aborted, or vLLM has a length limit of its own."
        )
