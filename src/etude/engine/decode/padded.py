"""Sampling on the padded path: transformers' `generate` keeps the cache, and etude draws."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from etude.engine.decode.draw import Sampling, draw
from etude.engine.decode.request import Request
from etude.engine.model.forward import Model


def decode_padded(
    model: Model, requests: Sequence[Request], sampling: Sampling, kv_budget: int, max_rows: int
) -> None:
    batch: list[Request] = []
    for request in sorted(requests, key=lambda request: len(request.prompt)):
        tokens = (len(batch) + 1) * (len(request.prompt) + sampling.max_new_tokens)
        # Unequal limits mean that the context is near its end, which padding would pass.
        alike = batch and request.limit == batch[0].limit
        alike = alike and (model.path.pad_prompts or len(request.prompt) == len(batch[0].prompt))
        if batch and (not alike or tokens > kv_budget or len(batch) == max_rows):
            _generate(model, batch, sampling)
            batch = []
        batch.append(request)
    _generate(model, batch, sampling)


def _generate(model: Model, requests: list[Request], sampling: Sampling) -> None:
    head = replace(model.head, scale=1.0, softcap=None)  # `generate` gives finished logits

    def force_our_draw(_ids: Tensor, logits: Tensor) -> Tensor:
        uniforms = np.stack([r.uniforms[min(r.drawn, r.limit - 1)] for r in requests])
        drawn = draw(head, logits, torch.from_numpy(uniforms).to(logits.device), sampling)
        for request, result in zip(requests, drawn.tolist(), strict=True):
            if not request.done:
                request.accept(*result)
        return torch.full_like(logits, -torch.inf).scatter(1, drawn[:, :1].long(), 0.0)

    def done(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return ids.new_full((len(ids),), all(r.done for r in requests), dtype=torch.bool)

    width = len(requests[-1].prompt)
    ids = model.tensor([[0] * (width - len(r.prompt)) + [*r.prompt] for r in requests])
    mask = model.tensor([[0] * (width - len(r.prompt)) + [1] * len(r.prompt) for r in requests])
    # `generate` fills in whatever is not set from the model's own defaults, so those are hidden.
    own = model.module.generation_config
    model.module.generation_config = GenerationConfig(
        max_new_tokens=requests[0].limit, do_sample=False, pad_token_id=0, use_cache=True
    )
    try:
        with model.hardware.autocast():
            model.module.generate(
                input_ids=ids,
                attention_mask=mask,
                logits_processor=[force_our_draw],
                stopping_criteria=[done],
            )
    finally:
        model.module.generation_config = own
