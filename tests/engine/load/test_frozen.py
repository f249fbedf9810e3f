"""Frozen models that are offloaded, or held in 4 bits."""

import pytest
import torch
import torch.distributed as dist

import etude
from etude.config.tables.models import FrozenSettings
from etude.engine.load.frozen import load_frozen
from etude.engine.load.source import Source

import oracle
import tiny

EPISODES = tiny.groups()[0]


def load(folder, plain, **settings):
    source = Source.find("model", tiny.save(folder, plain))
    return load_frozen(source, tiny.CPU, tiny.VOCABULARY, 64, FrozenSettings(**settings))


def test_an_offloaded_model_gives_the_plain_logprobs(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    try:
        found = load(tmp_path, plain := tiny.model(), offload=True).logprobs(EPISODES, 1.0)
    finally:
        dist.destroy_process_group()
    expected = [oracle.logprobs(plain, episode) for episode in EPISODES]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_4_bit_model_is_the_plain_one_with_rounded_weights(tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    plain = tiny.model("qwen2", hidden_size=64, intermediate_size=128)
    model = load(tmp_path, plain, four_bit=True)
    layer = plain.model.layers[0].mlp.up_proj
    assert model.module.model.layers[0].mlp.up_proj.weight.nbytes == layer.weight.nbytes // 8
    for layer in plain.model.modules():
        if isinstance(layer, torch.nn.Linear):
            rounded = functional.quantize_4bit(
                layer.weight.data, quant_type="nf4", compress_statistics=True
            )
            layer.weight.data = functional.dequantize_4bit(*rounded)
    expected = [oracle.logprobs(plain, episode) for episode in EPISODES]
    torch.testing.assert_close(model.logprobs(EPISODES, 1.0), expected, atol=1e-3, rtol=0)


def test_a_run_takes_a_4_bit_teacher_and_refuses_what_has_no_effect(tmp_path):
    pytest.importorskip("bitsandbytes")
    same = {"model": tiny.model(hidden_size=64, intermediate_size=128)}
    same |= {"teacher.model": same["model"], "frozen.four_bit": True}
    assert 1e-3 < tiny.loop("opd", tmp_path, **same).step()["teacher_kl"] < 0.5
    for method, key in [("sft", "four_bit"), ("opd", "offload")]:
        with pytest.raises(etude.InputError, match=f"frozen.{key}"):
            tiny.plan(method, tmp_path / method, frozen={key: True})
