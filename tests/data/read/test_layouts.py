import pytest

from etude.data.read.layouts import RowLayout
from etude.errors import InputError


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


SYSTEM = {"role": "system", "content": "S"}

# The row, then its messages, reply and answer.
LAYOUTS = {
    "GSM8K": (
        {"question": "Q", "answer": "So 9.\n#### 1,009"},
        [user("Q")],
        "So 9.\n#### 1,009",
        "1,009",
    ),
    "MATH": (
        {"problem": "Q", "solution": r"\boxed{1} is wrong; it is \boxed{\frac{1}{2}}."},
        [user("Q")],
        r"\boxed{1} is wrong; it is \boxed{\frac{1}{2}}.",
        r"\frac{1}{2}",
    ),
    "MATH with answer": ({"problem": "Q", "solution": "W", "answer": 0}, [user("Q")], "W", "0"),
    "DeepMath": ({"question": "Q", "final_answer": "x^2"}, [user("Q")], "x^2", "x^2"),
    "TRL text": ({"prompt": "Q", "completion": "R"}, [user("Q")], "R", None),
    "TRL solution": ({"prompt": [user("Q")], "solution": "4"}, [user("Q")], "4", "4"),
    "TRL messages": (
        {"prompt": [user("Q")], "completion": [assistant("R")]},
        [user("Q")],
        "R",
        None,
    ),
    "verl": (
        {"data_source": "d", "prompt": [user("Q")], "reward_model": {"ground_truth": "7"}},
        [user("Q")],
        None,
        "7",
    ),
    "ShareGPT": (
        {
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "gpt", "value": r"\boxed{3}"},
            ]
        },
        [user("Q")],
        r"\boxed{3}",
        "3",
    ),
    "chat": ({"messages": [SYSTEM, user("Q"), assistant("R")]}, [SYSTEM, user("Q")], "R", None),
    "chat in a cell": ({"messages": '[{"role": "user", "content": "Q"}]'}, [user("Q")], None, None),
    "Alpaca": ({"instruction": "Q", "input": "I", "output": "R"}, [user("Q\n\nI")], "R", None),
    "Alpaca, no input": ({"instruction": "Q", "input": "", "output": "R"}, [user("Q")], "R", None),
    "science": ({"prompt": "Q", "system": "S", "answer": "B"}, [SYSTEM, user("Q")], "B", "B"),
    "JSON answer": ({"prompt": "Q", "ground_truth": '["15"]'}, [user("Q")], None, "15"),
    "MBPP": (
        {
            "Text": "Q",
            "code": "R",
            "test_list": ["assert f(1) == 2\nassert f(3) == 4", "assert f(2) == 3"],
            "test_setup_code": "",
            "challenge_test_list": ["assert f(8) == 9"],
        },
        [user("Q\n\nYour code should pass this test:\n```python\nassert f(1) == 2\n```")],
        "R",
        None,
    ),
    "sanitized MBPP in cells": (
        {"prompt": "Q", "test_imports": "['import math']", "test_list": '["assert f(1)"]'},
        [user("Q\n\nYour code should pass this test:\n```python\nimport math\nassert f(1)\n```")],
        None,
        None,
    ),
    "MBPP, with its own prompt": (
        {"prompt": "Q: assert f(1)", "test_list": ["assert f(1)"]},
        [user("Q: assert f(1)")],
        None,
        None,
    ),
    "HumanEval": (
        {"prompt": "def f():\n", "canonical_solution": "    return 1\n", "test": "T"},
        [user("def f():\n")],
        "    return 1\n",
        None,
    ),
    "LiveCodeBench": (
        {"question_content": "Q", "starter_code": "class Solution:", "public_test_cases": "[]"},
        [user("Q\n\nComplete this Python code:\n```python\nclass Solution:\n```")],
        None,
        None,
    ),
    "TACO": (
        {"question": "Q", "starter_code": "", "input_output": "{}", "solutions": '["R", "S"]'},
        [user("Q\n\nWrite a Python program that reads standard input and prints the answer.")],
        "R",
        None,
    ),
    "APPS, with a function": (
        {"question": "Q", "input_output": '{"fn_name": "add"}', "solutions": ""},
        [user("Q\n\nWrite a Python function named `add`.")],
        None,
        None,
    ),
    "a code column of other data": ({"prompt": "Q", "code": "en"}, [user("Q")], None, None),
    "small number": ({"prompt": "Q", "answer": 1e-5}, [user("Q")], "0.00001", "0.00001"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_need_no_mapping(name):
    row, messages, reply, answer = LAYOUTS[name]
    [task] = RowLayout().read("", row).tasks
    assert (task.messages, task.reply and task.reply["content"], task.answer) == (
        messages,
        reply,
        answer,
    )


def test_every_assistant_turn_or_only_the_last_is_a_task():
    turns = [user("1"), assistant("2"), user("3"), assistant("4")]
    every = RowLayout(every_turn=True).read("", {"messages": turns}).tasks
    assert [(task.messages, task.reply) for task in every] == [
        (turns[:1], turns[1]),
        (turns[:3], turns[3]),
    ]
    assert RowLayout().read("", {"messages": turns}).tasks == every[1:]


def test_the_system_prompt_yields_to_a_rows_own():
    layout = RowLayout(system="default")
    rows = [{"prompt": "Q"}, {"prompt": "Q", "system": "S"}, {"prompt": [SYSTEM, user("Q")]}]
    found = [[m["content"] for m in layout.read("", row).tasks[0].messages] for row in rows]
    assert found == [["default", "Q"], ["S", "Q"], ["S", "Q"]]


def test_tool_calls_reach_templates_as_objects_and_other_columns_are_untouched():
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [
        {**user("Q"), "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    [task] = (
        RowLayout()
        .read("", {"messages": turns, "tools": '[{"name": "add"}]', "Level": [1, None]})
        .tasks
    )
    assert (task.messages, task.tools) == (
        [user("Q")],
        [{"type": "function", "function": {"name": "add"}}],
    )
    assert task.reply["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert task.columns["Level"] == [1, None]


def test_a_reply_is_never_guessed():
    [task] = RowLayout().read("", {"prompt": "Q", "completion": "", "answer": "4"}).tasks
    assert task.reply is None
    with pytest.raises(InputError, match="cannot continue"):
        RowLayout().read(
            "", {"prompt": [user("Q"), assistant("The sky is")], "completion": " blue."}
        )


def test_sft_uses_a_conversation_up_to_its_last_reply():
    row = {"messages": [user("1"), assistant("2"), user("3")]}
    assert [task.reply for task in RowLayout(needs_reply=True).read("", row).tasks] == [
        assistant("2")
    ]
    assert [task.messages for task in RowLayout().read("", row).tasks] == [row["messages"]]


def test_thinking_may_be_a_column():
    [task] = RowLayout().read("", {"prompt": "Q", "response": "R", "reasoning_content": "T"}).tasks
    assert task.reply["reasoning_content"] == "T"


def test_text_is_a_prompt_only_beside_tests():
    with pytest.raises(InputError, match="no prompt"):
        RowLayout().read("", {"text": "A page of prose."})


def test_mapped_tests_take_their_usual_names():
    layout = RowLayout({"tests": "checks.open", "hidden_tests": "secret"})
    row = {"prompt": "Q", "completion": "R", "checks": {"open": ["A"]}, "secret": ["B"]}
    [task] = layout.read("", row).tasks
    assert (task.columns["tests"], task.columns["hidden_tests"]) == (["A"], ["B"])
