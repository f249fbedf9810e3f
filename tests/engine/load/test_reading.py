"""Deferred weights stay unread, and then are what transformers loads and saves."""

import copy
import json
from pathlib import Path

import pytest
import torch
from reading import assert_deferred_as_loaded, tensors_in
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from etude.engine.deferred import Deferred, change, values
from etude.engine.load.reading import deferring
from etude.engine.load.source import Source, sample_as_read, weight_sample
from etude.engine.load.writing import save_model
from etude.errors import InputError

import families
import matrix
import tiny


def model_of(kind):
    if kind in families.FAMILIES:
        return families.model(kind)
    if kind in tiny.MODELS:
        return tiny.model(kind)
    sizes = {"head_dim": 8, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    config = AutoConfig.for_model(kind, **tiny.TOKENS | tiny.MODELS["qwen3"] | sizes)
    return AutoModelForCausalLM.from_config(config)


KINDS = [*families.FAMILIES | tiny.MODELS, "mixtral", "qwen3_moe"]


@pytest.mark.parametrize("kind", matrix.cases(KINDS, ["qwen3_5_moe", "mixtral"], ["nemotron_h"]))
def test_a_family_is_read_and_written_as_by_transformers(kind, tmp_path, monkeypatch):
    model_of(kind).bfloat16().save_pretrained(base := tmp_path / "base", max_shard_size=9000)
    tiny.tokenizer().save_pretrained(base)
    assert_deferred_as_loaded(base, torch.bfloat16)
    assert_deferred_as_loaded(base, torch.float16)
    found, expected = assert_deferred_as_loaded(base)
    monkeypatch.setattr("etude.engine.load.writing._FILE_BYTES", 30_000)
    save_model(ours := tmp_path / "ours", found)
    expected.save_pretrained(theirs := tmp_path / "theirs")
    assert len([*ours.glob("*.safetensors")]) > 2
    torch.testing.assert_close(tensors_in(ours), tensors_in(theirs), atol=0, rtol=0)
    assert (ours / "config.json").read_text() == (theirs / "config.json").read_text()
    again = type(expected).from_pretrained(ours).state_dict()
    torch.testing.assert_close(again, expected.state_dict(), atol=0, rtol=0)


def test_tensors_that_a_checkpoint_joins_are_split_and_joined_again(tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Chunk, WeightConverter

    rule = WeightConverter("both_proj.weight", ["gate_proj.weight", "up_proj.weight"], [Chunk()])
    usual = conversion_mapping.get_checkpoint_conversion_mapping
    monkeypatch.setattr(
        conversion_mapping,
        "get_checkpoint_conversion_mapping",
        lambda kind: [copy.deepcopy(rule)] if kind == "llama" else usual(kind),
    )
    base = tiny.save(tmp_path / "base", tiny.model())
    assert "model.layers.1.mlp.both_proj.weight" in tensors_in(base)
    save_model(tmp_path / "ours", assert_deferred_as_loaded(base)[0])
    torch.testing.assert_close(tensors_in(tmp_path / "ours"), tensors_in(base), atol=0, rtol=0)


def test_a_pickled_checkpoint_and_one_of_the_body_alone(tmp_path):
    module = tiny.model()
    tiny.save(tmp_path / "body", module.model)
    assert_deferred_as_loaded(tmp_path / "body")
    Path(tiny.save(tmp_path / "old", module), "model.safetensors").unlink()
    torch.save(module.state_dict(), tmp_path / "old/pytorch_model.bin")
    found, _ = assert_deferred_as_loaded(tmp_path / "old", read=["embed_tokens"])
    assert found.lm_head.weight is found.model.embed_tokens.weight


@pytest.mark.parametrize("fault", ["lacks a norm", "lacks an expert", "another width"])
def test_a_broken_checkpoint_is_refused_before_any_weight_is_used(fault, tmp_path):
    weights = tensors_in(tiny.save(tmp_path, tiny.model("qwen2_moe")))
    if fault == "another width":
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"moe_intermediate_size": 8}))
    else:
        lost = "input_layernorm" if fault == "lacks a norm" else "mlp.experts.2.up_proj"
        del weights[f"model.layers.1.{lost}.weight"]
        save_file({n: w.clone() for n, w in weights.items()}, tmp_path / "model.safetensors")
    with deferring(), pytest.raises(InputError, match="cannot load the weights"):
        Source.find("model", str(tmp_path)).read(torch.float32)


def test_a_model_object_is_copied_a_weight_at_a_time_and_left_as_it_was():
    with deferring():
        found = Source.find("model", given := tiny.model(), tiny.tokenizer()).read(torch.float32)
    assert found.lm_head.weight is found.model.embed_tokens.weight
    for weight, original in zip(found.parameters(), given.parameters(), strict=True):
        assert isinstance(weight, Deferred)
        assert weight.data.add_(1).equal(original + 1)


def test_code_that_knows_nothing_of_deferring_gets_the_right_values():
    def weight():
        return Deferred.like(torch.empty(2), lambda: torch.tensor([1.0, 2.0]))

    assert torch.cat([weight(), weight().detach()]).tolist() == [1, 2, 1, 2]
    (one := weight()).detach().mul_(2)
    (two := weight()).data[0] = 5
    change(three := copy.deepcopy(original := weight()), torch.neg)
    assert [w.tolist() for w in (one, two, three, original)] == [[2, 4], [5, 2], [-1, -2], [1, 2]]


def test_the_digest_is_of_the_weights_from_before_they_are_changed(tmp_path):
    found, expected = assert_deferred_as_loaded(tiny.save(tmp_path, tiny.model("qwen2_moe")))
    samples = sample_as_read(found)
    for parameter in reversed([*found.parameters()]):
        change(parameter, torch.neg)
        values(parameter)
    assert b"".join(samples) == weight_sample(expected.parameters())
