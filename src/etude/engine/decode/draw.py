"""Draw tokens, with randomness keyed by (seed, stream, task position, sample, token)."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from etude.engine.model.head import Head
from etude.engine.model.logprobs import gather_logprobs
from etude.episode import Episode

_BLOCK = 256


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stream: int = 0  # keeps validation's draws apart from training's
    remember: int = 0  # if not 0, top-p and top-k keep at most this many ids, and report them

    def key(self, episode: Episode) -> tuple[int, ...]:
        again = (episode.sampled.attempt,) if episode.sampled.attempt else ()
        return self.stream, episode.task.position, episode.sample, *again

    def uniforms(self, episode: Episode, count: int) -> NDArray[np.float32]:
        """[count, 2] numbers in (0, 1] for the episode's next tokens, whatever batch it is in."""
        seeds = np.random.SeedSequence(self.seed, spawn_key=self.key(episode))
        generator = np.random.default_rng(seeds)
        done = len(episode.completion_ids)
        return np.float32(1) - generator.random((done + count, 2), dtype=np.float32)[done:]


def draw(head: Head, projected: Tensor, uniforms: Tensor, sampling: Sampling) -> Tensor:
    """[rows, 3]: the token, its log-prob and the entropy, of the distribution that was sampled.

    With `sampling.remember`, the ids that it had follow, padded with −1.
    One fp32 tensor, which holds any id below 2²⁴ exactly, makes for one transfer from a GPU.
    """
    logprobs = head.normalize(projected, sampling.temperature or 1.0)
    kept = None
    if sampling.top_k or sampling.top_p < 1:
        logprobs, kept = _truncate(logprobs, sampling)
    probabilities = logprobs.exp()
    tokens = _choose(probabilities, uniforms) if sampling.temperature else logprobs.argmax(-1)
    entropy = -(probabilities * logprobs).nansum(-1)
    drawn = torch.stack([tokens.float(), gather_logprobs(logprobs, tokens), entropy], dim=-1)
    return drawn if kept is None or not sampling.remember else torch.cat([drawn, kept.float()], -1)


def _truncate(logprobs: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Top-k, then top-p of what is left, renormalised; and the ids that are left."""
    width = logprobs.shape[-1]
    top, ids = logprobs.topk(min(sampling.top_k or sampling.remember or width, width))
    if sampling.top_p < 1:
        probabilities = top.softmax(-1) if sampling.top_k else top.exp()
        top = top.masked_fill(
            probabilities.cumsum(-1) - probabilities >= sampling.top_p, -torch.inf
        )
    truncated = torch.full_like(logprobs, -torch.inf).scatter(-1, ids, top.log_softmax(-1))
    return truncated, ids.masked_fill(top.isneginf(), -1)


def _choose(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """A block of tokens, then a token in it: one fp32 running sum would lose the rare ones."""
    if spare := -probabilities.shape[-1] % _BLOCK:
        probabilities = F.pad(probabilities, (0, spare))
    blocks = probabilities.unflatten(-1, (-1, _BLOCK))
    block = _invert(blocks.sum(-1), uniforms[:, :1])
    rows = torch.arange(len(blocks), device=blocks.device)
    return block * _BLOCK + _invert(blocks[rows, block], uniforms[:, 1:])


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    """The first entry of positive weight whose running sum reaches `uniform` of the total."""
    running = weights.cumsum(-1) * (weights > 0)
    return (running >= uniform * running.amax(-1, keepdim=True)).int().argmax(-1)
