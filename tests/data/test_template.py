import pytest

from etude.data.template import Template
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
    with pytest.raises(InputError, match="turn it off"):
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
