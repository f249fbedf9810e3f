"""Tiny models in the form in which each family is published. A new family is one line."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import tiny

_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
_QWEN |= {"out_hidden_size": 32, "num_position_embeddings": 4}
_GEMMA = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
_GEMMA |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}
_ROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}}
_LLAMA4 = {"head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 16}

# The settings of the text side, and those of the vision tower if there is one.
FAMILIES = {
    "qwen3_5": (tiny.MODELS["qwen3_5_text"], _QWEN),
    "qwen3_5_moe": (tiny.MODELS["qwen3_next"], _QWEN),
    "qwen3_vl": (
        tiny.MODELS["llama"] | _ROPE | {"head_dim": 8},
        _QWEN | {"deepstack_visual_indexes": [0]},
    ),
    "qwen2_5_vl": (tiny.MODELS["llama"] | _ROPE, _QWEN | {"fullatt_block_indexes": [0]}),
    "mistral3": (tiny.MODELS["mistral"] | {"head_dim": 8}, _SIGLIP | {"head_dim": 8}),
    "gemma4": (tiny.MODELS["gemma4_text"] | {"pad_token_id": 0}, _GEMMA),
    "llama4": (
        tiny.MODELS["llama"] | _LLAMA4,
        _SIGLIP | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "smolvlm": (tiny.MODELS["llama"], _SIGLIP),
    "qwen3_next": (tiny.MODELS["qwen3_next"], None),
    "lfm2": (tiny.MODELS["lfm2"], None),
    "gpt_oss": (tiny.MODELS["gpt_oss"], None),
    "granitemoehybrid": (tiny.MODELS["granitemoehybrid"], None),
    "falcon_h1": (tiny.MODELS["falcon_h1"], None),
    "nemotron_h": (tiny.MODELS["nemotron_h"], None),
}
PADDED = {"llama4"}  # for its chunked attention


def model(kind):
    text, vision = FAMILIES[kind]
    if vision is None:
        return tiny.model(kind, **text)
    config = AutoConfig.for_model(kind, text_config=tiny.TOKENS | text, vision_config=vision)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
