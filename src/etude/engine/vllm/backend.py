"""What the sampler asks of vLLM, wherever it runs."""

import math
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from etude.config.tables import MAX_KEPT
from etude.engine.decode.draw import Sampling
from etude.engine.decode.request import Request

Weights = Iterator[tuple[str, Tensor]]

MAX_PADDING = 1024  # ids that one request can bias
_BANNED = -100.0  # the lowest bias that a server takes
_IMPOSSIBLE = -9999.0  # how a server writes −∞


@dataclass(frozen=True)
class VllmJob:
    """One sample. Equal jobs are the same draw, but for the weights."""

    prompt: tuple[int, ...]
    limit: int
    seed: int
    sampling: Sampling

    @classmethod
    def of(cls, request: Request, sampling: Sampling) -> "VllmJob":
        episode = request.episode
        key = (*sampling.key(episode), len(episode.completion_ids))
        [bits] = np.random.SeedSequence(sampling.seed, spawn_key=key).generate_state(1, np.uint64)
        return cls(request.prompt, request.limit, int(bits) >> 1, sampling)


def candidates(top_k: int, top_p: float, vocabulary: int) -> int:
    """How many log-probs a token must come with, to show all that top-k and top-p kept."""
    if not top_k and top_p == 1:
        return 0
    return min(2 * top_k or MAX_KEPT, MAX_KEPT, vocabulary)  # vLLM keeps all that tie for k-th


@dataclass(frozen=True)
class Completion:
    tokens: Sequence[int]
    logprobs: Sequence[float]
    entropies: Sequence[float]
    kept: Sequence[Sequence[int]]


@dataclass(frozen=True)
class Dialect:
    """Puts a job in vLLM's words, and reads its reply."""

    stop_ids: Collection[int]
    vocabulary: int
    rows: int  # of the head, which may be padded beyond the vocabulary

    def _candidates(self, sampling: Sampling) -> int:
        remembers = bool(sampling.remember and sampling.temperature)
        return remembers * candidates(sampling.top_k, sampling.top_p, self.vocabulary)

    def parameters(self, job: VllmJob) -> dict[str, Any]:
        """Keys that `SamplingParams` and the completions route share. None is left to a default
        that a model's generation config could set."""
        count = self._candidates(job.sampling)
        return {
            "max_tokens": job.limit,
            "seed": job.seed,
            "temperature": job.sampling.temperature,
            "top_p": job.sampling.top_p,
            "top_k": job.sampling.top_k or count,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "ignore_eos": True,
            "stop_token_ids": sorted(self.stop_ids),
            "logit_bias": dict.fromkeys(range(self.vocabulary, self.rows), _BANNED) or None,
            "logprobs": count,
        }

    def completion(
        self, job: VllmJob, tokens: Sequence[int], tops: Iterable[Mapping[int, float]]
    ) -> Completion:
        """`tops` has, for each token, its own log-prob and those of the candidates."""
        logprobs, entropies = array("d"), array("d")
        kept: list[Sequence[int]] = []
        truncated = self._candidates(job.sampling)
        for token, top in zip(tokens, tops, strict=True):
            logprobs.append(top[token])
            if truncated:
                left = {n: p for n, p in top.items() if p > _IMPOSSIBLE and n < self.vocabulary}
                entropies.append(-sum(math.exp(p) * p for p in left.values()))
                kept.append(array("i", left))
            else:
                # Its expectation is the entropy, if the token was drawn and not chosen.
                entropies.append(-top[token] if job.sampling.temperature else math.nan)
                kept.append(())
        return Completion(tokens, logprobs, entropies, kept)


class Backend(Protocol):
    """Every rank calls each of these in step, except `start`."""

    shared: bool  # by all ranks, of which the first sends it the weights

    def awake(self) -> AbstractContextManager[bool]:
        """Around all other calls. Gives whether vLLM had to be woken."""

    def load_weights(self, weights: Weights, tag: str) -> None:
        """Zero every weight, so that one that does not arrive is missed; then load these."""

    def load_adapter(self, folder: Path, tag: str) -> None:
        """Sample through this adapter from now on, and no longer read the one before."""

    def score(self, ids: Sequence[int]) -> list[float] | None:
        """The log-prob of each id but the first, over the whole head; or None, if another rank
        asks for all."""

    def serving(self) -> AbstractContextManager[None]:
        """Around waiting for jobs, of which each rank may start any number."""

    def start(self, jobs: Sequence[VllmJob]) -> list[Future[Completion]]: ...

    def close(self) -> None: ...
