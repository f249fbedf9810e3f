"""The one attention function that etude registers with transformers.

It does no arithmetic itself: the forward keyword `etude_layout` carries an object that knows the
batch's shape, a prefix tree or the sampler's cache, and attends accordingly.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from etude.engine.device.fusing import uncompiled

NAME = "etude"

# Layers whose arguments have been checked, which is too slow to repeat at every decode step.
_CHECKED: WeakSet[nn.Module] = WeakSet()


class UnsupportedModelError(Exception):
    """The model needs something that the fast path cannot give exactly."""


@dataclass(frozen=True)
class Layer:
    """How one layer attends."""

    number: int  # of the layer that made its keys
    scale: float
    window: int | None  # a query sees this many keys, itself included
    softcap: float | None
    sinks: Tensor | None = None  # [heads]
    use_flash: bool = False  # where FlashAttention serves its shapes
    fused: bool = False  # whether its kernels may be compiled
    use_flex: bool = False  # where FlashAttention does not

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else (scores / self.softcap).tanh() * self.softcap


@dataclass(frozen=True)
class SeqLens:
    """The numbers of queries and of keys in each sequence that a kernel attends over."""

    queries: Sequence[int]
    keys: Sequence[int]
    causal: bool  # with a sequence's last query aligned to its last key
    window: int | None


# (states, lengths, inputs padded with zeros to [sequences, tokens, …]) → (outputs, last states)
Step = Callable[..., tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Recurrence:
    """How one layer carries a state from token to token."""

    step: Step
    shape: tuple[int, ...]  # of a state
    for_heads: Callable[[Tensor], "Recurrence"]  # the same for those of its heads, or channels

    def zeros(self, count: int, device: torch.device) -> Tensor:
        return torch.zeros(count, *self.shape, dtype=torch.float32, device=device)


class Layout(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads, head_dim]; key and value may have fewer heads."""

    def scan(self, recurrence: Recurrence, *inputs: Tensor) -> Tensor:
        """All are [tokens, heads, …]. A forward makes its scans in the same order every time."""


@uncompiled
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    etude_layout: Layout,
    etude_layers: Sequence[tuple[int, int | None]],
    etude_flash: bool,
    etude_fused: bool,
    etude_flex: bool,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query, key, value: [1, heads, tokens, head_dim]. Returns [1, tokens, heads, head_dim]."""
    index: Any = module.layer_idx
    number, window = etude_layers[index]
    scale = scaling or query.shape[-1] ** -0.5
    layer = Layer(number, scale, window, softcap, s_aux, etude_flash, etude_fused, etude_flex)
    if module not in _CHECKED:
        _check_supported(module, layer.window, attention_mask, others)
        _CHECKED.add(module)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    if query.dtype != value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    return etude_layout.attend(layer, query, key, value).unsqueeze(0), None


def _check_supported(
    module: nn.Module, window: int | None, attention_mask: Tensor | None, others: dict[str, Any]
) -> None:
    # The start-up check is too short to reach a real window, so the two sources must agree.
    config: Any = getattr(module, "config", None)
    unstated = window if getattr(config, "layer_types", None) else None
    if (others.get("sliding_window", unstated) or None) != window:
        raise UnsupportedModelError("its config and its layers disagree on the sliding window")
    others.pop("position_ids", None)
    extras = [name for name, given in others.items() if isinstance(given, Tensor)]
    if attention_mask is not None or extras:
        raise UnsupportedModelError(f"its attention takes {', '.join(extras) or 'its own mask'}")


AttentionInterface.register(NAME, _attention)
