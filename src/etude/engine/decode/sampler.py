"""The sampler: extends episodes with tokens from the policy, on whichever path it takes."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from etude.engine.decode.decoder import Decoder, plan_cache
from etude.engine.decode.draw import Sampling
from etude.engine.decode.padded import decode_padded
from etude.engine.decode.request import Request
from etude.engine.device.decode_weights import decode_weights
from etude.engine.device.sizes import MAX_ROWS
from etude.engine.model.forward import Model
from etude.episode import Episode


@dataclass(frozen=True)
class Sampler:
    model: Model
    stop_ids: Collection[int]
    kv_budget: int  # tokens in the cache
    context: int | None = None  # the model's longest sequence
    complete: Callable[[Episode], bool] | None = None  # ends a sample that has no end token

    def extend(self, episodes: Sequence[Episode], sampling: Sampling) -> None:
        """Sample each episode on from where it stands, to an end token or the limit."""
        with self.model.whole() as model, torch.inference_mode():
            self._extend(model, episodes, sampling)

    def _extend(self, model: Model, episodes: Sequence[Episode], sampling: Sampling) -> None:
        by_prompt: dict[tuple[int, ...], list[Request]] = {}
        for episode in episodes:
            if not episode.token_count:
                episode.policy_version = self.model.version
            request = Request(episode, sampling, self.stop_ids, self.context, self.complete)
            if not request.done:
                by_prompt.setdefault(request.prompt, []).append(request)
        # Rows of one prompt wait side by side, so that its slot is freed when they are done.
        requests = [request for group in by_prompt.values() for request in group]
        if not requests:
            return
        limits = self.kv_budget, MAX_ROWS[model.hardware.device.type]
        weights = decode_weights(model.module, model.hardware)
        with model.mode(), weights if model.path.packed else nullcontext():
            if model.path.padded:
                decode_padded(model, requests, sampling, *limits)
            else:
                Decoder(model, requests, sampling, plan_cache(requests, *limits)).run()
