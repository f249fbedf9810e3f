"""A quantised checkpoint is unpacked before it trains, or refused."""

import json
from pathlib import Path

import pytest
import torch
from reading import assert_deferred_as_loaded
from safetensors.torch import load_file, save_file

import etude
from etude.errors import InputError

import tiny

BLOCKS = {"weight_block_size": [16, 16]}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8(name, weight):
    """What is stored for a weight, and what that stands for."""
    if not name.endswith("_proj.weight"):
        return {name: weight}, weight
    scales = torch.rand(len(weight) // 16, weight.shape[1] // 16) / 100 + 0.005
    spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
    packed = (weight / spread).to(torch.float8_e4m3fn)
    return {name: packed, f"{name}_scale_inv": scales}, packed.float() * spread


def mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    powers = torch.randint(121, 124, codes.shape[:-1], dtype=torch.uint8)
    values = FP4[codes.long()] * 2.0 ** (powers[..., None].float() - 127)
    blocks = codes[..., ::2] | codes[..., 1::2] << 4
    return {f"{name}_blocks": blocks, f"{name}_scales": powers}, values.flatten(2).mT


def publish(folder, module, **packing):
    config = json.loads((file := Path(tiny.save(folder, module)) / "config.json").read_text())
    file.write_text(json.dumps(config | {"quantization_config": packing}))
    return {
        "model": str(folder),
        "tokenizer": None,
        "data.train": [{"prompt": "a", "completion": "b"}],
    }


@pytest.mark.parametrize(
    ("kind", "pack", "more"),
    [("qwen3", fp8, BLOCKS), ("qwen2_moe", fp8, BLOCKS), ("gpt_oss", mxfp4, {})],
)
def test_it_is_unpacked(kind, pack, more, tmp_path):
    module = tiny.model(kind, intermediate_size=32)
    given = publish(base := tmp_path / "base", module, quant_method=pack.__name__, **more)
    packed = {name: pack(name, w) for name, w in load_file(base / "model.safetensors").items()}
    save_file(
        {k: v for stored, _ in packed.values() for k, v in stored.items()},
        base / "model.safetensors",
    )
    for dtype in (torch.float32, torch.bfloat16):
        assert_deferred_as_loaded(base, dtype)
    etude.train(**tiny.settings("sft", tmp_path / "run", **given, steps=1, **{"optim.lr": 1e-5}))
    assert "quantization" not in (tmp_path / "run/model/config.json").read_text()
    trained = load_file(tmp_path / "run/model/model.safetensors")
    for name, (_, meant) in packed.items():
        assert trained[name].dtype == torch.float32
        assert (trained[name] - meant).abs().max() < 2e-5, name


def test_another_kind_is_refused_before_it_loads(tmp_path):
    given = publish(tmp_path / "base", tiny.model(), quant_method="gptq", bits=4)
    with pytest.raises(InputError, match="quantised with gptq"):
        tiny.plan("sft", tmp_path / "run", **given)
