"""What a model's layers need of the fast path, read from its config and its modules."""

from typing import Any

from etude.engine.attention import recurrent
from etude.engine.attention.interface import UnsupportedModelError

_WINDOWED = {"sliding_attention", "hybrid_sliding"}
_RECURRENT = {"conv", "linear_attention", "hybrid", "hybrid_sliding"}
_KNOWN = {"full_attention", "moe", "mlp", *_WINDOWED, *_RECURRENT}


def rope_switch(config: Any) -> int | None:
    """The length past which LongRoPE rescales a whole forward, and so every row in it."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    switches = rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]
    return rope["original_max_position_embeddings"] if switches else None


def attention_layers(model: Any) -> list[tuple[int, int | None]]:
    """For each layer, the layer that makes its keys, and its window.

    Some models pass the window only in the mask, which etude never gets. Raises
    `UnsupportedModelError` for a model that needs the padded path.
    """
    config, decoder = model.config.get_text_config(), model.get_decoder()
    kinds = getattr(config, "layer_types", None) or []
    if unknown := set(kinds) - _KNOWN:
        raise UnsupportedModelError(f"it has layers of type {', '.join(sorted(unknown))}")
    stateful = getattr(model, "_is_stateful", False) or _RECURRENT & set(kinds)
    if not (hybrid := recurrent.register(decoder)) and stateful:
        raise UnsupportedModelError("it has recurrent layers of an unknown kind")
    if not (hybrid or model.is_backend_compatible()):  # hybrids use it, but do not say so
        raise UnsupportedModelError("it does not use transformers' attention interface")
    window = getattr(config, "sliding_window", None) or None
    if not kinds:
        if getattr(config, "attention_chunk_size", None):
            raise UnsupportedModelError("it has chunked attention")
        return [(number, window) for number in range(config.num_hidden_layers)]
    sharing = {m.layer_idx for m in decoder.modules() if getattr(m, "is_kv_shared_layer", False)}
    last_with_keys: dict[str, int] = {}
    layers = []
    for number, kind in enumerate(kinds):
        if number not in sharing:
            last_with_keys[kind] = number
        layers.append((last_with_keys[kind], window if kind in _WINDOWED else None))
    return layers
