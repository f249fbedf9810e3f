"""The one attention function that etude registers with transformers.

It does no arithmetic itself: the forward keyword `etude_layout` carries an object that knows the
batch's shape, a prefix tree or the sampler's cache, and attends accordingly.
"""

from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakSet

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

NAME = "etude"

# Layers whose arguments have been checked, which is too slow to repeat at every decode step.
_SERVED: WeakSet[nn.Module] = WeakSet()


class UnsupportedModelError(Exception):
    """The model needs something that the fast path cannot give exactly."""


@dataclass(frozen=True)
class Layer:
    """How one layer attends."""

    number: int
    scale: float
    window: int | None  # a query sees this many keys, its own included
    softcap: float | None

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else (scores / self.softcap).tanh() * self.softcap


class Layout(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads, head_dim]; key and value may have fewer heads."""


def read_windows(model: PreTrainedModel) -> list[int | None]:
    """Each layer's window. Some models pass it only in the mask, which etude never gets."""
    config = model.config.get_text_config()
    if getattr(model, "_is_stateful", False):
        raise UnsupportedModelError("it has recurrent layers")
    if not model.is_backend_compatible():
        raise UnsupportedModelError("it does not use transformers' attention interface")
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None)
    if not kinds:
        if getattr(config, "attention_chunk_size", None):
            raise UnsupportedModelError("it has chunked attention")
        return [window] * config.num_hidden_layers
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise UnsupportedModelError(f"it has layers of type {', '.join(sorted(unknown))}")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    etude_layout: Layout,
    etude_windows: list[int | None],
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query, key, value: [1, heads, tokens, head_dim]. Returns [1, tokens, heads, head_dim]."""
    number: Any = module.layer_idx
    layer = Layer(number, scaling or query.shape[-1] ** -0.5, etude_windows[number], softcap)
    if module not in _SERVED:
        _refuse_the_unknown(module, layer.window, attention_mask, others)
        _SERVED.add(module)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    if query.dtype != value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    return etude_layout.attend(layer, query, key, value).unsqueeze(0), None


def _refuse_the_unknown(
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
