"""Each family, as it is published, trains exactly and comes out as it went in."""

import json
import shutil
from pathlib import Path

import families
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import etude
from etude.data.chat.template import Template
from etude.engine.load.source import Source
from etude.episode import Task, flatten
from etude.errors import InputError
from etude.runs.sources import finding_sources

import oracle
import tiny

PROCESSOR = '{"image_processor_type": "Theirs"}'


def published(kind, folder):
    tiny.save(folder, families.model(kind))
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return str(folder)


def settings(base, out, **changes):
    own = {"model": base, "tokenizer": None, "sample.prompts": 2, "sample.max_new_tokens": 10}
    return tiny.settings("grpo", out, **own | {"sample.group_size": 2} | changes)


def logits(module):
    return oracle.logits(module.eval(), tiny.groups()[0][0]).detach()


@pytest.mark.parametrize("kind", families.FAMILIES)
def test_a_family(kind, tmp_path):
    base, plain = published(kind, tmp_path / "base"), families.model(kind)
    loop = tiny.loop("grpo", tmp_path / "unused", model=base, tokenizer=None)
    assert loop.run.policy.path.padded == (kind in families.PADDED)
    groups = loop.method.credit(loop.method.collect(loop.run.stream.take(2)))
    for episode in (episodes := flatten(groups)):
        logprobs = oracle.logprobs(plain, episode)
        torch.testing.assert_close(
            torch.tensor(episode.sampler_logprobs), logprobs.detach(), atol=2e-4, rtol=0
        )
        (-(episode.advantages * logprobs).mean() / len(episodes)).backward()
    found = oracle.method_gradients(loop, groups)
    assert oracle.gradient_error(found, oracle.gradients(plain)) < 1e-3

    lora = {"lora.rank": 2, "optim.lr": 0.02, "checkpoint.every": 1}
    etude.train(**settings(base, out := tmp_path / "run", **lora))
    whole = load_file(out / "model/model.safetensors")
    before = load_file(Path(base) / "model.safetensors")
    assert whole.keys() == before.keys()
    changed = [name for name in whole if not whole[name].equal(before[name])]
    frozen = ("vision", "visual", "projector", "connector", "router", ".experts.", ".gate.")
    assert changed
    assert not [name for name in changed if any(word in name for word in frozen)]
    config = json.loads((out / "model/config.json").read_bytes())
    assert config["architectures"] == [type(plain).__name__]
    if families.FAMILIES[kind][1]:
        assert (out / "model/preprocessor_config.json").read_text() == PROCESSOR
    merged = logits(type(plain).from_pretrained(out / "model", attn_implementation="eager"))
    assert (merged - logits(plain)).abs().max() > 0.01
    adapted = peft.PeftModel.from_pretrained(plain, out / "model/adapter")
    torch.testing.assert_close(merged, logits(adapted), atol=1e-3, rtol=0)
    again = Source.find("model", str(out / "model/adapter")).load(torch.float32, tiny.CPU.device)
    torch.testing.assert_close(merged, logits(again), atol=1e-3, rtol=0)

    shutil.rmtree(out / "model")
    shutil.rmtree(out / "checkpoints/step-000002")
    etude.train(**settings(base, out, **lora))
    resumed = load_file(out / "model/model.safetensors")
    assert all(resumed[name].equal(whole[name]) for name in whole)


def test_a_fully_trained_model_keeps_its_vision_tower(tmp_path):
    base = published("qwen3_5", tmp_path / "base")
    for steps in (1, 2):
        etude.train(**settings(base, tmp_path / "run", steps=steps, **{"optim.weight_decay": 0.1}))
    before, after = (load_file(tmp_path / at / "model.safetensors") for at in ("base", "run/model"))
    assert {("visual" in name, after[name].equal(before[name])) for name in before} == {
        (True, True),
        (False, False),
    }


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_that_began_on_the_text_side_alone_stays_there(rank, tmp_path, monkeypatch):
    base, out = published("qwen3_5_moe", tmp_path / "base"), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("etude.runs.sources._began_early", lambda _: True)
        etude.train(**settings(base, out, steps=1, **{"lora.rank": rank}))
    with finding_sources(str(out)):
        assert Source.find("model", base).early
    etude.train(**settings(base, out, steps=2, **{"lora.rank": rank}))
    for folder in ("model", "checkpoints/step-000002"):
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
    policy.export(tmp_path, {tiny.END})
    exported = type(policy.module).from_pretrained(tmp_path)
    expected = exported.state_dict()
    sent = dict(policy.whole_weights())
    assert sent.keys() == expected.keys() - exported.all_tied_weights_keys.keys()
    for name, weight in sent.items():
        torch.testing.assert_close(weight, expected[name], msg=name)


def test_a_template_that_reads_only_lists_of_parts_gets_the_text():
    parts = tiny.CHAT.replace("{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}")
    ids = [
        Template("m", tiny.tokenizer(each)).prompt_ids(Task("Why?")) for each in (tiny.CHAT, parts)
    ]
    assert ids[0] == ids[1]
    with pytest.raises(InputError, match="leaves out the text"):
        Template("m", tiny.tokenizer(tiny.CHAT.replace("m.content", "m.words")))


def test_the_text_side_of_an_export_loads_in_the_precision_that_was_trained(tmp_path):
    module = families.model("qwen3_5").bfloat16()
    module.config.text_config.dtype = torch.bfloat16
    tiny.policy(module).export(tmp_path, {tiny.END})
    assert AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.float32
