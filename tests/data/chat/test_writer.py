"""The saved chat template renders, in plain transformers, what the run trained on."""

import copy
import json
import shutil

import pytest
from published import NAMES, call, published, tool
from transformers import AutoTokenizer

import etude
from etude.data.chat import multiturn
from etude.data.chat.template import Template
from etude.episode import Task
from etude.trainer.saving import Saver

import tiny
from calling import client

# As SmolLM2's: any role is written as it is, and tools and calls are not.
PLAIN = (
    "{% if messages[0].role != 'system' %}<turn>system\nBe kind.<end>\n{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{{ mood }}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add"}}]
TURNS = [
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "", "tool_calls": [call("add", a="é")]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "So."},
]
TRAINED = (
    '<turn>system\n{}\n\nTools:\n{{"name": "add"}}\n'
    'To call one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call><end>\n'
    "<turn>user\nQ<end>\n"
    '<turn>assistant\n<tool_call>{{"name": "add", "arguments": {{"a": "é"}}}}</tool_call><end>\n'
    "<turn>tool\n2<end>\n<turn>assistant\nGlad: "
)
DEVELOPER = {"role": "developer", "content": "In French."}


def train(out, messages, tools=TOOLS, **changes):
    rows = [{"messages": messages, "tools": tools}] * 3
    given = {"tokenizer": tiny.tokenizer(PLAIN), "data.train": rows, "steps": 1}
    etude.train(**tiny.settings("sft", out, **given | changes))
    return next(out.glob("checkpoints/*"))


def prompt(folder, messages, tools=TOOLS, **options):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tools, add_generation_prompt=True, tokenize=False, **options
    )


def test_an_agents_model_has_the_tool_format_though_no_step_was_left(tmp_path):
    def agent(row, url, key):
        with client(url, key) as policy:
            policy.chat.completions.create(model="policy", messages=TURNS[:1], tools=TOOLS)
        return 1.0

    given = {"tokenizer": tiny.tokenizer(PLAIN), "env.agent": agent, "rewards": None, "steps": 1}
    given["model"] = tiny.model(max_position_embeddings=1024)
    for _ in range(2):
        model = etude.train(**tiny.settings("grpo", tmp_path, **copy.deepcopy(given))).model
        assert prompt(model, TURNS[:3], mood="Glad: ") == TRAINED.format("Be kind.")
        shutil.rmtree(model)


def test_the_model_its_checkpoint_and_its_export_render_what_was_trained(tmp_path):
    glad = {"data.template_options": {"mood": "Glad: "}}
    checkpoint = train(tmp_path / "run", [DEVELOPER, *TURNS], **glad)
    etude.export(checkpoint, tmp_path / "export")
    for folder in (tmp_path / "run/model", checkpoint, tmp_path / "export"):
        assert prompt(folder, [DEVELOPER, *TURNS[:3]]) == TRAINED.format("In French.")
        assert prompt(folder, TURNS[:3]) == TRAINED.format("Be kind.")
        assert prompt(folder, TURNS[:1], None, mood="Sad: ") == (
            "<turn>system\nBe kind.<end>\n<turn>user\nQ<end>\n<turn>assistant\nSad: "
        )
    # As a server is sent a call: with no content, and its arguments as text.
    sent = {"role": "assistant", "tool_calls": [call("add")]}
    sent["tool_calls"][0]["function"]["arguments"] = '{"a": "é"}'
    assert prompt(checkpoint, [TURNS[0], sent, TURNS[2]]) == TRAINED.format("Be kind.")

    again = {"model": str(tmp_path / "run"), "tokenizer": None}
    assert "not used here" not in etude.check(**tiny.settings("sft", tmp_path / "b", **again))
    train(tmp_path / "b", [DEVELOPER, *TURNS], **again)
    first, second = (tmp_path / run / "model/chat_template.jinja" for run in ("run", "b"))
    assert first.read_text() == second.read_text()


def test_a_run_that_added_nothing_saves_the_models_own_template(tmp_path):
    etude.export(train(tmp_path / "run", TURNS[::3], None), tmp_path / "export")
    for folder in ("run/model", "export"):
        assert (tmp_path / folder / "chat_template.jinja").read_text() == PLAIN


def test_a_checkpoint_of_an_earlier_release_gets_the_template_when_it_is_exported(
    tmp_path, monkeypatch
):
    def earlier(saver, state=Saver.state):
        return {key: value for key, value in state(saver).items() if key != "loading"}

    with monkeypatch.context() as patch:
        patch.setattr(Saver, "state", earlier)
        patch.setattr(Template, "exported", lambda _, **__: PLAIN, raising=False)
        glad = {"data.template_options": {"mood": "Glad: "}}
        checkpoint = train(tmp_path / "run", TURNS, **glad)
    assert "Tools" not in prompt(checkpoint, TURNS[:3])
    etude.export(checkpoint, tmp_path / "export")
    assert prompt(tmp_path / "export", TURNS[:3]) == TRAINED.format("Be kind.")


def test_a_reward_model_is_trained_on_the_calls_that_its_saved_template_shows(tmp_path):
    rows = [{"prompt": [DEVELOPER, *TURNS[:3]], "chosen": "A", "rejected": "B", "tools": TOOLS}] * 3
    given = {"tokenizer": tiny.tokenizer(PLAIN), "data.train": rows}
    planned = tiny.plan("reward_model", tmp_path / "run", **given)
    episode = planned.method.collect([planned.train.task(0, 0)])[0][0]
    read = tiny.tokenizer().decode([*episode.task.prompt_ids, *episode.completion_ids])
    assert read.startswith(TRAINED.format("In French.").replace("Glad: ", "A<end>"))


# One for each thing that a template may lack: a system role, a tool role, or a form for calls.
LACKING = ["smollm2", "gemma", "gemma3", "phi4", "deepseekv3", "qwen2_5_vl", "smolvlm", "qwen3"]


@pytest.mark.parametrize("name", [name for name in LACKING if name in NAMES])
def test_etude_reads_a_saved_template_as_it_read_the_original(name):
    """So a run's model goes on as it was trained, in `etude eval` or in another run."""
    tools, results = [tool("add", a="string")], [TURNS[2]]
    start = [DEVELOPER] * (name != "gemma")
    task = Task([*start, *TURNS[:3]], tools=tools, reply=TURNS[1])

    def seen(template):
        encoded = template.encode(task, with_reply=True)
        parsed = multiturn.parse(
            template, encoded, encoded.reply_ids, opening=encoded.opening, cut=False
        )
        bridge = multiturn.bridge(template, encoded, encoded.reply_ids, parsed.message, results)
        return encoded.prompt_ids, encoded.reply_ids, parsed, bridge, template.stop_ids

    original = published(name)
    before, saved = seen(original), copy.deepcopy(original.tokenizer)
    saved.chat_template = original.exported()
    plain = saved.apply_chat_template(task.messages, tools, add_generation_prompt=True)
    assert plain["input_ids"] == [*before[0]]
    assert seen(Template(name, saved)) == before


def test_the_default_format_keeps_each_image_in_its_place():
    template = published("qwen2_5_vl")
    multiturn.check_turns(template, "tool")
    parts = [{"type": "text", "text": "A"}, {"type": "image"}, {"type": "text", "text": "B"}]
    turns = [
        {"role": "user", "content": parts},
        *TURNS[1:3],
        {"role": "user", "content": parts[1:]},
    ]
    text = template.tokenizer.apply_chat_template(
        turns, TOOLS, chat_template=template.exported(), tokenize=False
    )
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    assert f"user\nA{image}B<|im_end|>" in text
    assert text.endswith(f"user\n{image}B<|im_end|>\n")
    assert json.dumps(TOOLS[0]["function"]) in text
