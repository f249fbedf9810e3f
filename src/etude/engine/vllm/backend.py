"""What the sampler asks of vLLM, wherever it runs."""

import math
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from etude.config.tables.sampling import MAX_KEPT
from etude.config.tables.vllm import VllmSettings
from etude.engine.decode.params import SamplingParams
from etude.engine.decode.request import Request
from etude.engine.device.hardware import Hardware
from etude.engine.load.source import Source
from etude.engine.load.writing import Weights

MAX_PADDING = 1024  # ids that one request can bias
_BANNED = -100.0  # the lowest bias that a server takes
_IMPOSSIBLE = -9999.0  # how a server writes −∞


@dataclass(frozen=True)
class VllmJob:
    """One sample to draw. On the same weights, equal jobs give the same sample."""

    prompt: tuple[int, ...]
    limit: int
    seed: int
    sampling: SamplingParams

    @classmethod
    def of(cls, request: Request, sampling: SamplingParams) -> "VllmJob":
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
class VllmPlan:
    """How a run uses vLLM: the weights that it sends, and the form of its requests."""

    settings: VllmSettings
    source: Source
    hardware: Hardware
    adapter: int  # the rank of the LoRA adapter that is sent, or 0 if whole weights are
    on_cpu: bool
    max_model_len: int | None = None
    stop_ids: Collection[int] = ()

    @property
    def context(self) -> int | None:
        return min(filter(None, (self.max_model_len, self.source.context)), default=None)

    @property
    def untied(self) -> bool:
        """On a CPU, vLLM would go on using a packed copy of a tied head after a reload."""
        return self.on_cpu and getattr(self.source.config, "tie_word_embeddings", False)

    @property
    def padding(self) -> range:
        """The rows of the head that are no token."""
        return range(self.source.vocabulary, self.source.config.get_text_config().vocab_size)

    def _candidates(self, sampling: SamplingParams) -> int:
        if not (sampling.max_kept and sampling.temperature):
            return 0
        return candidates(sampling.top_k, sampling.top_p, self.source.vocabulary)

    def sampling_params(self, job: VllmJob) -> dict[str, Any]:
        """Every key is given, or the model's generation config could supply its default."""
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
            "logit_bias": dict.fromkeys(self.padding, _BANNED) or None,
            "logprobs": count,
        }

    def completion(
        self, job: VllmJob, tokens: Sequence[int], tops: Iterable[Mapping[int, float]]
    ) -> Completion:
        """`tops` has, for each token, its own log-prob and those of the candidates."""
        logprobs, entropies = array("d"), array("d")
        kept: list[Sequence[int]] = []
        truncated, vocabulary = self._candidates(job.sampling), self.source.vocabulary
        for token, top in zip(tokens, tops, strict=True):
            logprobs.append(top[token])
            if truncated:
                left = {n: p for n, p in top.items() if p > _IMPOSSIBLE and n < vocabulary}
                entropies.append(-sum(math.exp(p) * p for p in left.values()))
                kept.append(array("i", left))
            else:
                # −log p estimates the entropy, unless the token was taken greedily.
                entropies.append(-top[token] if job.sampling.temperature else math.nan)
                kept.append(())
        return Completion(tokens, logprobs, entropies, kept)


class Backend(Protocol):
    """vLLM in this process, or a server. Every method but `start` is a collective."""

    shared: bool  # whether all ranks use one vLLM, to which rank 0 sends the weights
    first_number: int  # for a sync's tag, on rank 0

    def awake(self) -> AbstractContextManager[bool]:
        """Keep vLLM awake for the calls inside. It yields whether vLLM had been asleep."""

    def load_weights(self, weights: Weights, tag: str) -> float:
        """Make these vLLM's weights, and return the share of their bytes that rank 0 sent."""

    def load_adapter(self, folder: Path, tag: str) -> None:
        """Replace the LoRA adapter that vLLM samples with."""

    def score(self, ids: Sequence[int]) -> list[float] | None:
        """The log-prob of each id but the first. A server answers rank 0, and others get None."""

    def serving(self) -> AbstractContextManager[None]:
        """Inside this, each rank may start any number of jobs and wait for them."""

    def start(self, jobs: Sequence[VllmJob]) -> list[Future[Completion]]: ...

    def close(self) -> None: ...
