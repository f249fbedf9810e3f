import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from etude.data.chat.template import Template
from etude.episode import Task
from etude.errors import InputError

import tiny

DROPS = tiny.CHAT.replace("m.content", "m.content.split('</think>')[-1]")
OPENS = DROPS.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
SWITCH = tiny.CHAT.replace(
    "assistant\n{% endif %}",
    "assistant\n{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
)
PROMPT = "<bos><turn>user\nQ<end>\n<turn>assistant\n"
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CALL_TEXT = 'CALL {"name": "add", "arguments": {"a": 1}}'


def encoded(template, reply=None, options=None, **task):
    words = tiny.tokenizer(template)
    reply = {"content": reply} if isinstance(reply, str) else reply
    task = Task(**{"prompt": "Q", **task}, reply=reply and {"role": "assistant", **reply})
    task = Template("tiny", words, options=options).encode(task, with_reply=bool(reply))
    return words.decode(task.prompt_ids), words.decode(task.reply_ids)


def test_a_prompt_has_one_bos_with_a_template_or_without():
    assert encoded(tiny.CHAT, "R") == (PROMPT, "R<end>")
    assert encoded(None, " R", system="S") == ("<bos>S\n\nQ", " R<end>")


def test_chat_can_be_turned_off():
    words = tiny.tokenizer()
    assert words.decode(Template("tiny", words, chat=False).prompt_ids(Task("Q"))) == "<bos>Q"


@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        (tiny.CHAT, "<think>T</think>R", "<think>T</think>R<end>"),
        (DROPS, "<think>T</think>R", "<think>T</think>R<end>"),
        (DROPS, "T</think>R", "<think>\nT</think>R<end>"),
        (tiny.CHAT, {"content": "R", "reasoning_content": "T"}, "<think>\nT\n</think>\n\nR<end>"),
        (
            tiny.CHAT,
            {"content": "So R", "reasoning_content": "R"},
            "<think>\nR\n</think>\n\nSo R<end>",
        ),
        (DROPS, "<think>R</think>So R", "<think>R</think>So R<end>"),
        (OPENS, "<think>\nT</think>R", "T</think>R<end>"),
        (OPENS, "R", "</think>\n\nR<end>"),
        (tiny.CHAT, "Use <think> tags.", "Use <think> tags.<end>"),
        (tiny.CHAT, "<think>cut sho", "<think>cut sho"),
        (OPENS, "<think>cut sho", "cut sho"),
        (None, "<think>cut sho", "<think>cut sho"),
        (tiny.CHAT, {"content": "", "tool_calls": [CALL]}, CALL_TEXT + "<end>"),
        (
            DROPS,
            {"content": "<think>T</think>", "tool_calls": [CALL]},
            f"<think>T</think>{CALL_TEXT}<end>",
        ),
    ],
)
def test_thinking_is_trained_whatever_the_template_does_with_it(template, reply, expected):
    assert encoded(template, reply)[1] == expected


def test_a_completion_starts_inside_a_think_tag_that_the_template_opened():
    words = tiny.tokenizer(OPENS)
    template = Template("tiny", words)
    task = template.encode(Task("Q"), with_reply=False)
    ids = words.encode("T</think><turn>R<end>", add_special_tokens=False)
    assert template.decode(task, ids) == "<think>\nT</think>R"


def test_tools_tool_turns_and_options_reach_the_template():
    turns = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
    ]
    prompt, _ = encoded(
        SWITCH, options={"enable_thinking": False}, prompt=turns, tools=[{"name": "add"}]
    )
    assert prompt.startswith('<bos><turn>tools\n[{"name": "add"}]<end>')
    assert prompt.endswith(
        f"{CALL_TEXT}<end>\n<turn>tool\n2<end>\n<turn>assistant\n<think></think>"
    )


def test_what_a_template_would_lose_is_refused():
    with pytest.raises(InputError, match="would never see"):
        encoded("{{ messages[-1].content }}<end>", tools=[{"name": "add"}])
    with pytest.raises(InputError, match="enable_thinking=true"):
        encoded(SWITCH, "<think>T</think>R", options={"enable_thinking": False})
    with pytest.raises(InputError, match=r"data\.chat_template"):
        encoded(None, prompt=[{"role": "user", "content": "Q"}] * 2)


def test_end_tokens_come_from_the_tokenizer_the_generation_config_and_the_template(tmp_path):
    model = tiny.model(eos_token_id=40)
    model.generation_config.eos_token_id = [41, 42]
    folder = tiny.save(tmp_path / "model", model, tiny.tokenizer(eos="<eos>"))
    template = tiny.plan("grpo", tmp_path / "run", model=folder, tokenizer=None).policy.template
    assert template.stop_ids == {tiny.EOS, tiny.END, 40, 41, 42}
    assert template.end_id == tiny.END


def test_tools_and_options_reach_the_students_and_the_teachers_own_templates(tmp_path):
    (tmp_path / "tools.json").write_text('[{"name": "add"}]')
    data = {"train": tiny.ROWS, "tools": tmp_path / "tools.json"}
    both = {"tokenizer": tiny.tokenizer(SWITCH), "teacher.tokenizer": tiny.tokenizer("T" + SWITCH)}
    options = {"template_options": {"enable_thinking": False}}
    plan = tiny.plan("opd", tmp_path / "run", data=data | options, **both)
    task = plan.train.task(0, 0)
    student = tiny.tokenizer().decode(task.prompt_ids)
    assert re.fullmatch(r'.*"name": "add".*<think></think>', student, re.DOTALL)
    assert tiny.tokenizer().decode(plan.teacher.template.prompt_ids(task)) == "T" + student

    with pytest.raises(InputError, match="enable_thinking"):
        tiny.plan(
            "opd", tmp_path / "run", data=data | {"template_options": {"thinking": 0}}, **both
        )


def test_a_teacher_that_would_read_an_answer_as_thinking_is_refused(tmp_path):
    with pytest.raises(InputError, match="ends inside <think>"):
        tiny.plan("opd", tmp_path, **{"teacher.tokenizer": tiny.tokenizer(OPENS)})


def published(name):
    """A real model's template, from those that TRL ships, on the tiny tokenizer."""
    if not (trl := find_spec("trl")):
        pytest.skip("needs TRL's collection of chat templates")
    text = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    words = tiny.tokenizer(text)
    marks = re.findall(r"<\|[a-z_]+\|>|<｜[^｜]+｜>|<\w+_of_turn>", text)
    words.add_tokens(sorted(set(marks)), special_tokens=True)
    return Template(name, words)


def target(template, **reply):
    task = template.encode(Task("Q", reply={"role": "assistant", **reply}), with_reply=True)
    return task.opening + template.tokenizer.decode(task.reply_ids)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("qwen2_5", r"<think>\s*WHY\s*</think>\s*THUS<\|im_end\|>"),
        ("qwen3", r"<think>\s*WHY\s*</think>\s*THUS<\|im_end\|>"),
        ("qwen3_5_think", r"<think>\s*WHY\s*</think>\s*THUS<\|im_end\|>"),
        ("deepseek_r1_distill", r"<think>\s*WHY\s*</think>\s*THUS<｜end▁of▁sentence｜>"),
        ("llama3_1", r"<think>\s*WHY\s*</think>\s*THUS<\|eot_id\|>"),
        ("gemma3", r"<think>\s*WHY\s*</think>\s*THUS<end_of_turn>"),
        ("gptoss", r"<\|channel\|>analysis<\|message\|>WHY.*final<\|message\|>THUS<\|return\|>"),
    ],
)
def test_published_templates_train_thinking_in_their_own_form(name, pattern):
    template = published(name)
    assert re.fullmatch(pattern, target(template, content="<think>WHY</think>THUS"))
    assert re.fullmatch(pattern, target(template, content="THUS", reasoning_content="WHY"))


def test_published_templates_train_a_tool_call_or_refuse_it():
    for name in ("qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe", "gemma4"):
        assert "add" in target(published(name), content="", tool_calls=[CALL])
    with pytest.raises(InputError, match="leaves out the reply's tool call"):
        target(published("deepseek_r1_distill"), content="", tool_calls=[CALL])
