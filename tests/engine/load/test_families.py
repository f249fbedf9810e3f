"""Each family, as it is published, trains exactly and comes out as it went in."""

import shutil

import peft
import pytest
import torch
from earlier import stored_by
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import etude
from etude.data.chat.template import Template
from etude.engine.load.finder import LoadOptions
from etude.engine.load.source import Source
from etude.episode import Task
from etude.errors import InputError

import families
import matrix
import tiny

PROCESSOR = '{"image_processor_type": "Theirs"}'


def published(kind, folder):
    tiny.save(folder, families.model(kind))
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return str(folder)


@pytest.mark.parametrize(
    "kind",
    matrix.cases(
        families.FAMILIES,
        quick=["qwen3_5"],
        slow=["qwen3_5_moe", "gemma4", "llama4", "gpt_oss", "nemotron_h"],
    ),
)
def test_a_family(kind, tmp_path):
    path = families.check(published(kind, tmp_path / "base"), families.model(kind), tmp_path)
    assert path.padded == (kind in families.PADDED)
    before, after = (load_file(tmp_path / at / "model.safetensors") for at in ("base", "run/model"))
    changed = [name for name in after if not after[name].equal(before[name])]
    frozen = ("vision", "visual", "projector", "connector", "router", ".experts.", ".gate.")
    assert not [name for name in changed if any(word in name for word in frozen)]
    if families.FAMILIES[kind][1]:
        assert (tmp_path / "run/model/preprocessor_config.json").read_text() == PROCESSOR


def test_a_fully_trained_model_keeps_its_vision_tower(tmp_path):
    base = published("qwen3_5", tmp_path / "base")
    for steps in (1, 2):
        etude.train(
            **families.settings(base, tmp_path / "run", steps=steps, **{"optim.weight_decay": 0.1})
        )
    before, after = (load_file(tmp_path / at / "model.safetensors") for at in ("base", "run/model"))
    assert {("visual" in name, after[name].equal(before[name])) for name in before} == {
        (True, True),
        (False, False),
    }


@pytest.mark.parametrize("rank", [matrix.further(0), 2])
@pytest.mark.slow
def test_a_run_that_began_on_the_text_side_alone_stays_there(rank, tmp_path, monkeypatch):
    base, out = published("qwen3_5_moe", tmp_path / "base"), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("etude.runs.upgrade.load_options", lambda _: LoadOptions(True, True))
        etude.train(**families.settings(base, out, steps=1, **{"lora.rank": rank}))
    stored_by("f694e2d", out)
    for steps in (2, 3):  # from the old checkpoint, and from one that records how it loads
        etude.train(
            **families.settings(base, out, steps=steps, **{"lora.rank": rank, "checkpoint.keep": 1})
        )
    for folder in ("model", "checkpoints/step-000003"):
        module = Source.find("model", str(out / folder)).load(torch.float32, tiny.CPU.device)
        assert type(module).__name__ == "Qwen3_5MoeForCausalLM"


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("gemma4", "all-linear"), ("qwen3_next", ["q_proj", "gate_proj", "up_proj", "down_proj"])],
)
def test_what_goes_to_vllm_is_what_is_exported(kind, targets, tmp_path):
    policy = tiny.policy(families.model(kind), lora={"rank": 2, "targets": targets})
    for parameter in (p for p in policy.module.parameters() if p.requires_grad):
        parameter.data.normal_(std=0.1)
    sent = {name: weight.clone() for name, weight in policy.whole_weights()}
    policy.export(tmp_path, {tiny.END})
    exported = type(policy.module).from_pretrained(tmp_path)
    expected = exported.state_dict()
    assert sent.keys() == expected.keys() - exported.all_tied_weights_keys.keys()
    for name, weight in sent.items():
        torch.testing.assert_close(weight, expected[name], msg=name)


def test_a_template_that_reads_only_lists_of_parts_gets_the_text():
    parts = tiny.CHAT.replace("{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}")
    ids = [
        Template("m", tiny.tokenizer(each)).prompt_ids(Task("Why?")) for each in (tiny.CHAT, parts)
    ]
    assert ids[0] == ids[1]
    with pytest.raises(InputError, match="leaves out the user's message"):
        Template("m", tiny.tokenizer(tiny.CHAT.replace("m.content", "m.x"))).prompt_ids(Task("Q"))


def test_the_text_side_of_an_export_loads_in_the_precision_that_was_trained(tmp_path):
    module = families.model("qwen3_5").bfloat16()
    module.config.text_config.dtype = torch.bfloat16
    tiny.policy(module).export(tmp_path, {tiny.END})
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.float32


def test_an_adapter_that_peft_would_not_load_back_is_refused(tmp_path, monkeypatch):
    load = peft.set_peft_model_state_dict

    def garbling(model, weights):
        return load(model, {name.replace("mlp.", "mlp.."): x for name, x in weights.items()})

    monkeypatch.setattr(peft, "set_peft_model_state_dict", garbling)
    with pytest.raises(InputError, match=r"load back a LoRA adapter on model\.layers\.0\.mlp"):
        tiny.plan("sft", tmp_path, lora={"rank": 2})
    assert tiny.plan("sft", tmp_path, lora={"rank": 2, "targets": ["q_proj"]}).steps


@pytest.mark.parametrize("rank", [matrix.further(0), 2])
@pytest.mark.slow
def test_the_layers_that_draft_tokens_come_out_as_they_went_in(rank, tmp_path):
    base = tiny.save(tmp_path / "base", plain := families.model("qwen3_5"))
    draft = torch.randn(4, 4).bfloat16()
    original = load_file(file := tmp_path / "base/model.safetensors") | {"mtp.fc.weight": draft}
    file.unlink()
    save_file(original, file, {"format": "pt"})

    etude.train(**families.settings(base, first := tmp_path / "first", **{"lora.rank": rank}))
    etude.train(**families.settings(str(first), second := tmp_path / "second"))
    etude.export(first, tmp_path / "finished")
    shutil.rmtree(first / "model")
    etude.export(first, tmp_path / "unfinished")

    for folder in (second / "model", tmp_path / "finished", tmp_path / "unfinished"):
        assert (found := load_file(folder / "model.safetensors")).keys() == original.keys()
        assert found["mtp.fc.weight"].equal(draft)
        report = type(plain).from_pretrained(folder, output_loading_info=True)[1]
        assert not report["missing_keys"]
