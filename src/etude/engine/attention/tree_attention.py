"""Attention over a prefix tree, with plain SDPA on any device or FlashAttention on CUDA."""

from functools import cached_property
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.engine.attention.interface import Layer
from etude.engine.attention.recompute import recomputable
from etude.engine.attention.tree import Tree
from etude.engine.device import flash

# Queries go in blocks, so that a mask is never length² and keys that none can see are left out.
_BLOCK = 256


class Causal:
    """The last tokens of a sequence, of at most `longest`, attend to all that precedes them."""

    def __init__(self, longest: int, device: torch.device) -> None:
        self._longest, self._device = longest, device
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """The output, in blocks."""
        end, outputs = len(key) - len(query), []
        for block in query.split(_BLOCK):
            start = max(0, end + 1 - layer.window) if layer.window else 0
            end += len(block)
            outputs.append(self._block(layer, block, key[start:end], value[start:end]))
        return outputs

    def _block(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The last query lines up with the last key. `is_causal` lines up the first ones."""
        mask = self._mask(layer.window)[-len(query) :, -len(key) :]
        query, key, value = (x.transpose(0, 1).unsqueeze(0) for x in (query, key, value))
        on_cpu = query.device.type == "cpu"
        if layer.softcap or not on_cpu:  # elsewhere, a mask with grouped heads has no fused kernel
            repeats = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        if layer.softcap:  # which SDPA cannot do
            scores = layer.cap((query @ key.mT).float() * layer.scale)
            output = scores.masked_fill(~mask, -torch.inf).softmax(-1).to(value.dtype) @ value
        else:
            output = F.scaled_dot_product_attention(
                query, key, value, mask, scale=layer.scale, enable_gqa=on_cpu
            )
        return output.squeeze(0).transpose(0, 1)

    def _mask(self, window: int | None) -> Tensor:
        """[block, longest]: every block's mask is its lower right corner."""
        if window not in self._masks:
            keys = torch.arange(self._longest, device=self._device)
            distance = keys[-_BLOCK:, None] - keys
            self._masks[window] = (distance >= 0) & (distance < (window or self._longest))
        return self._masks[window]


class TreeAttention:
    def __init__(self, tree: Tree, device: torch.device, use_flash: bool) -> None:
        self._tree, self._device, self._use_flash = tree, device, use_flash
        self._causal = Causal(max(map(len, tree.lines)), device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._use_flash and flash.serves(layer, key, value):
            return flash.attend_gathered(layer, query, key, value, self._gather)
        segments = self._tree.segments
        # One split, not many slices: the backward of each slice would be as large as the whole.
        lengths = [segment.length for segment in segments]
        queries, keys, values = (x.split(lengths) for x in (query, key, value))
        outputs = []
        for segment, own_queries in zip(segments, queries, strict=True):
            seen_keys = _join([keys[number] for number in segment.path])
            seen_values = _join([values[number] for number in segment.path])
            outputs += self._causal.attend(layer, own_queries, seen_keys, seen_values)
        return _join(outputs)

    @cached_property
    def _gather(self) -> flash.Gather:
        segments = self._tree.segments
        spans = [torch.arange(s.start, s.start + s.length) for s in segments]
        index = torch.cat([*chain.from_iterable((spans[n] for n in s.path) for s in segments)])
        return flash.Gather.of(
            index.to(self._device),
            [segment.length for segment in segments],
            [segment.depth + segment.length for segment in segments],
        )


def _join(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    detached = [part.detach() for part in parts]
    return recomputable(torch.cat(parts), lambda: torch.cat(detached))
