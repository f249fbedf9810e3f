import re

import pytest
from published import published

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
    with pytest.raises(InputError, match="need a chat template, as do tools"):
        encoded(None, tools=[{"name": "add"}])
    with pytest.raises(InputError, match="leaves out call 1 of the 1 in a turn, to 'add'"):
        encoded("{{ tools }}{{ messages[-1].content }}<end>", {"content": "", "tool_calls": [CALL]})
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
    assert tiny.tokenizer().decode(plan.teacher.of(task).template.prompt_ids(task)) == "T" + student

    with pytest.raises(InputError, match="enable_thinking"):
        tiny.plan(
            "opd", tmp_path / "run", data=data | {"template_options": {"thinking": 0}}, **both
        )


def test_a_teacher_that_would_read_an_answer_as_thinking_is_refused(tmp_path):
    with pytest.raises(InputError, match="ends inside <think>"):
        tiny.plan("opd", tmp_path, **{"teacher.tokenizer": tiny.tokenizer(OPENS)})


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
    forgets = Template(
        "tiny", tiny.tokenizer("{{ tools }}{# tool_calls #}" + DROPS.replace("m.tool_calls", "[]"))
    )
    with pytest.raises(InputError, match="leaves out call 1 of the 1"):
        target(forgets, content="", tool_calls=[CALL])


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("qwen3_8", "<think>why</think>so", "<think>\nwhy\n</think>\n\nso<|im_end|>"),
        ("deepseekv4_1_flash", "<think>why</think>so", "<think>why</think>so<｜end▁of▁sentence｜>"),
        ("glm4moe", "so", "\n<think></think>\nso<|user|>"),
        ("glm4_7", "so", "<think></think>so<|user|>"),
        ("gemma4", "<think>why</think>so", "<|channel>thought\nwhy\n<channel|>so<turn|>"),
        ("gemma4_v2", "<think>why</think>so", "<|channel>thought\nwhy\n<channel|>so<turn|>"),
        ("gemma4_v10", "so", "so<turn|>"),
        ("gptoss", "<think>cut sho", "<|channel|>analysis<|message|>cut sho"),
        ("inkling", "so", "<|content_text|>so<|end_message|><|content_model_end_sampling|>"),
    ],
)
def test_a_reply_is_trained_as_the_template_writes_it(name, content, expected):
    assert target(published(name), content=content) == expected


def test_a_call_is_trained_with_the_token_that_ends_one():
    ends = {"glm5": "<|observation|>", "gemma4_v10": "<|tool_response>", "gptoss": "}<|call|>"}
    for name, end in ends.items():
        assert target(published(name), content="", tool_calls=[CALL]).endswith(end)


def test_an_answer_closes_the_thought_that_gemma_opens_after_a_result():
    template = published("gemma4_v10", enable_thinking=True)
    turns = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "2"},
    ]
    for content, expected in (("so", ""), ("<think>why</think>so", "why\n")):
        task = Task(turns, reply={"role": "assistant", "content": content})
        task = template.encode(task, with_reply=True)
        text = template.tokenizer.decode(task.prompt_ids + task.reply_ids)
        assert text.endswith(f"<tool_response|><|channel>thought\n{expected}<channel|>so<turn|>")
        assert template.decode(task, task.reply_ids) == f"<think>{expected.strip()}</think>so"


def test_earlier_turns_give_their_thinking_to_a_template_that_takes_it_apart():
    turns = [("user", "Q"), ("assistant", "<think>why</think>so"), ("user", "And?")]
    task = Task([{"role": role, "content": content} for role, content in turns])
    assert "<think>\nwhy\n</think>\n\nso<|im_end|>" in published("qwen3_8").prompt_text(task)
    assert "final<|message|>so<|end|>" in published("gptoss").prompt_text(task)
