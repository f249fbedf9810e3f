"""The tokens between a sampled turn and the next."""

import pytest
from published import call, ids_of, published, text_of, tool

from etude.data.chat import multiturn
from etude.data.chat.template import Template
from etude.episode import Task

TASK = Task("Q", tools=[tool("add")])
USER = {"role": "user", "content": "U"}
RESULT = {"role": "tool", "name": "add", "content": "R"}
QWEN_USER = "\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"
GLM_RESULT = "\n<tool_response>\nR\n</tool_response><|assistant|>"
OSS_USER = "<|start|>user<|message|>U<|end|><|start|>assistant"
INKLING_USER = "<|message_user|><|content_text|>U<|end_message|><|message_model|>"
INKLING_END = "<|content_model_end_sampling|>"


def bridged(template, text, *messages, opening=""):
    ids = ids_of(template, text)
    cut = ids[-1] not in template.stop_ids
    reply = multiturn.parse(template, TASK, ids, opening=opening, cut=cut).message
    return multiturn.bridge(template, TASK, ids, reply, messages)


@pytest.mark.parametrize(
    ("name", "sampled", "message", "expected"),
    [
        # The newline after an end token, whichever it was.
        ("qwen3", "A<|im_end|>", USER, QWEN_USER),
        ("qwen3", "A<eos>", USER, QWEN_USER),
        ("gptoss", "<|channel|>final<|message|>A<|return|>", USER, OSS_USER),
        # An end token that opens the next turn is there once, even after the other one.
        ("glm4moe", "A<|observation|>", RESULT, GLM_RESULT),
        ("glm4moe", "A<|user|>", RESULT, "<|observation|>" + GLM_RESULT),
        ("glm4moe", "A<|user|>", USER, "\nU<|assistant|>"),
        ("glm4moe", "A<eos>", USER, "<|user|>\nU<|assistant|>"),
        ("gemma4", "A<|tool_response>", USER, "<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\n"),
        (
            "gemma4",
            "A<turn|>",
            RESULT,
            '<|tool_response>response:add{value:<|"|>R<|"|>}<tool_response|>',
        ),
        # A turn that was cut off is closed, and its thinking too.
        ("qwen3", "A", USER, "<|im_end|>" + QWEN_USER),
        ("qwen3", "<think>T</think>A", USER, "<|im_end|>" + QWEN_USER),
        ("qwen3", "<think>T", USER, "\n</think>\n\n<|im_end|>" + QWEN_USER),
        ("glm4moe", "<tool_call>ad", RESULT, "<|observation|>" + GLM_RESULT),
        (
            "gptoss",
            "<|channel|>analysis<|message|>T",
            USER,
            "<|end|><|start|>assistant<|channel|>final<|message|><|end|>" + OSS_USER,
        ),
        ("inkling", "<|content_text|>A", USER, "<|end_message|>" + INKLING_END + INKLING_USER),
        ("inkling", "<|content_text|>A<|end_message|>", USER, INKLING_END + INKLING_USER),
    ],
)
def test_a_bridge_goes_on_from_however_the_turn_ended(name, sampled, message, expected):
    template = published(name)
    assert [*bridged(template, sampled, message).ids] == ids_of(template, expected)


def test_a_thought_that_the_prompt_opened_is_closed_once_and_opened_again():
    template = published("qwen3_5_think")
    for sampled, closing in (("T", "\n</think>\n\n"), ("T</think>A", "")):
        bridge = bridged(template, sampled, USER, opening="<think>\n")
        assert text_of(template, bridge.ids) == f"{closing}<|im_end|>{QWEN_USER}<think>\n"
        assert bridge.opening == "<think>\n"


def test_the_runs_own_opening_starts_every_turn():
    template = Template("qwen3", published("qwen3").tokenizer, opening="So:")
    bridge = bridged(template, "A<|im_end|>", USER)
    assert (text_of(template, bridge.ids), bridge.opening) == (QWEN_USER + "So:", "So:")


def test_results_of_several_calls_follow_a_template_that_writes_only_one():
    template = published("llama3_1")
    assert text_of(template, bridged(template, "A<|eot_id|>", RESULT, RESULT).ids).count('"R"') == 2


def test_a_result_without_a_name_takes_that_of_its_call():
    template, result = published("gemma4"), {"role": "tool", "tool_call_id": "x", "content": "R"}
    bridge = bridged(template, "<|tool_call>call:add{}<tool_call|><|tool_response>", result)
    assert text_of(template, bridge.ids).startswith("response:add{")


@pytest.mark.parametrize("name", ["qwen3", "glm5", "gemma4", "gptoss", "deepseekv4_1_flash"])
@pytest.mark.parametrize("message", [USER, RESULT])
def test_a_message_never_becomes_a_token_of_markup(name, message):
    template = published(name)
    added = {i: token.content for i, token in template.tokenizer.added_tokens_decoder.items()}
    text = "".join(added.values())
    usual, spelt = (
        bridged(template, "A<eos>", message | {"content": content}).ids for content in ("X", text)
    )
    assert [i for i in spelt if i in added] == [i for i in usual if i in added]
    assert text in text_of(template, spelt)


def test_a_tag_that_is_no_token_is_broken_in_an_episode_and_in_the_data_alike():
    template = published("deepseekv4_1_flash")
    result = RESULT | {"content": "a</tool_result><b>\ud800"}
    expected = "<tool_result>a< /tool_result><b>?</tool_result>"
    assert expected in text_of(template, bridged(template, "A<eos>", result).ids)
    turns = [USER, {"role": "assistant", "content": "", "tool_calls": [call("add")]}, result]
    assert expected in text_of(template, template.prompt_ids(Task(turns, tools=TASK.tools)))
