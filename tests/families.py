"""Tiny models in the form in which each family is published. A new family is one line."""

import json
import shutil
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

import etude
from etude.engine.load.source import Source
from etude.episode import flatten

import oracle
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
    "gemma3": (tiny.MODELS["gemma3_text"], _SIGLIP),
    "llama4": (
        tiny.MODELS["llama"] | _LLAMA4,
        _SIGLIP | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "idefics3": (tiny.MODELS["llama"] | {"pad_token_id": 0}, _SIGLIP),
    "qwen3_next": (tiny.MODELS["qwen3_next"], None),
    "lfm2": (tiny.MODELS["lfm2"], None),
    "gpt_oss": (tiny.MODELS["gpt_oss"], None),
    "granitemoehybrid": (tiny.MODELS["granitemoehybrid"], None),
    "falcon_h1": (tiny.MODELS["falcon_h1"], None),
    "nemotron_h": (tiny.MODELS["nemotron_h"], None),
}
PADDED = {"llama4"}  # for its chunked attention


def model(kind, text=(), vision=(), **others):
    """The arguments change the settings of its text side, of its tower, and of the whole."""
    own, tower = FAMILIES[kind]
    text, vision = own | dict(text), tower and tower | dict(vision)
    if vision is None:
        return tiny.model(kind, **text)
    config = AutoConfig.for_model(
        kind, text_config=tiny.TOKENS | text, vision_config=vision, **others
    )
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def settings(base, out, **changes):
    own = {"model": base, "tokenizer": None, "sample.prompts": 2, "sample.max_new_tokens": 10}
    return tiny.settings("grpo", out, **own | {"sample.group_size": 2} | changes)


def check(base, plain, folder):
    """It trains exactly and comes out as it went in. `base` holds `plain`. Returns its path."""
    plain.requires_grad_()  # also a router's bias, whose gradient is 0
    loop = tiny.loop(
        "grpo", folder / "unused", model=base, tokenizer=None, **{"sample.group_size": 3}
    )
    groups = loop.method.credit(loop.method.collect(loop.run.stream.take(2)))
    for episode in (episodes := flatten(groups)):
        logprobs, sampled = oracle.logprobs(plain, episode), torch.tensor(episode.sampled.logprobs)
        torch.testing.assert_close(sampled, logprobs.detach(), atol=2e-4, rtol=0)
        (-(episode.advantages * logprobs).mean() / len(episodes)).backward()
    found, expected = oracle.method_gradients(loop, groups), oracle.gradients(plain)
    assert not any(expected.pop(name).any() for name in expected.keys() - found.keys())
    assert oracle.gradient_error(found, expected) < 1e-3

    lora = {"lora.rank": 2, "optim.lr": 0.02, "checkpoint.every": 1}
    etude.train(**settings(base, out := folder / "run", **lora))
    whole = load_file(out / "model/model.safetensors")
    assert whole.keys() == load_file(Path(base) / "model.safetensors").keys()
    config = json.loads((out / "model/config.json").read_bytes())
    assert config["architectures"] == [type(plain).__name__]
    merged = _logits(type(plain).from_pretrained(out / "model", attn_implementation="eager"))
    change = float((merged - _logits(plain)).abs().max())
    assert change > 1e-4
    close = {"atol": min(1e-3, change / 10), "rtol": 0}
    adapted = peft.PeftModel.from_pretrained(plain, out / "model/adapter")
    torch.testing.assert_close(merged, _logits(adapted), **close)
    again = Source.find("model", str(out / "model/adapter")).load(torch.float32, tiny.CPU.device)
    torch.testing.assert_close(merged, _logits(again), **close)

    shutil.rmtree(out / "model")
    shutil.rmtree(out / "checkpoints/step-000002")
    etude.train(**settings(base, out, **lora))
    resumed = load_file(out / "model/model.safetensors")
    assert all(resumed[name].equal(whole[name]) for name in whole)
    return loop.run.policy.path


def _logits(module):
    return oracle.logits(module.eval(), tiny.groups()[0][0]).detach()
