"""Every chat template that TRL ships, against its own rendering."""

from contextlib import suppress

import jinja2
import pytest
from published import EVERY_NAME, call, ids_of, published, text_of, tokenizer_for, tool

from etude.data.chat import multiturn
from etude.data.chat.replies import split_thinking
from etude.data.chat.template import Template
from etude.episode import Task
from etude.errors import InputError

TOOLS = [tool("add", code="string", items="array", more="boolean", n="integer"), tool("wait")]
ADD = call("add", code="7", items=[1.5, {"z": "é, y: x"}], more=True, n=7)
QUESTION, FOLLOW_UP = ({"role": "user", "content": text} for text in ("Q", "And?"))
THINKS = {"enable_thinking": True, "thinking": True}

# By the start of their names.
PARTS = ("idefics", "llava_next", "smolvlm")  # they take only lists of parts
NO_CALLS = ("lfm2_training", "lfm2_v3", "smollm3")  # they show tools, and drop calls
ONE_CALL = ("llama3_1", "llama3_2", "gptoss")


def own_rendering(template, messages, tools):
    """Plain transformers' text, or None where the template alone cannot write the conversation."""
    if template.name.startswith(PARTS):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    with suppress(jinja2.TemplateError, TypeError):
        return template.tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False, **THINKS
        )


def play(template, reply, messages, tools=None):
    """The text of one turn and the bridge after it, once the turn is seen to read back."""
    task = template.encode(Task([QUESTION], tools=tools, reply=reply), with_reply=True)
    ids = task.reply_ids
    assert [i in template.stop_ids for i in ids] == [False] * (len(ids) - 1) + [True]
    parsed = multiturn.parse(template, task, ids, opening=task.opening, cut=False)
    assert (parsed.message, parsed.attempts) == (reply, reply.get("tool_calls", []))
    thought, answer = split_thinking(template.decode(task, ids))
    assert thought.strip() == reply.get("reasoning_content", "")
    assert tools or answer.strip() == reply["content"]
    bridge = multiturn.bridge(template, task, ids, reply, messages)
    return text_of(template, task.prompt_ids + ids), text_of(template, bridge.ids)


def check(template, *, several):
    plain = {"role": "assistant", "content": "So."}
    calls = [ADD, call("wait")] if several else [ADD]
    calling = {"role": "assistant", "content": "", "tool_calls": calls}
    results = [{"role": "tool", "name": c["function"]["name"], "content": "R"} for c in calls]
    multiturn.check_turns(template)
    for reply, messages, tools in ((plain, [FOLLOW_UP], None), (calling, results, TOOLS)):
        if tools:
            multiturn.check_turns(template, "tool")
        turn, bridge = play(template, reply, messages, tools)
        assert play(template, reply | {"reasoning_content": "Why."}, messages, tools)[1] == bridge
        if tools and template.tool_additions.get("definitions"):
            history = template.prompt_text(Task([QUESTION, reply, *messages], tools=tools))
        else:
            named = [c | {"id": f"call{n:05}"} for n, c in enumerate(reply.get("tool_calls", []))]
            messages = [m | {"tool_call_id": f"call{n:05}"} for n, m in enumerate(messages)]
            reply = reply | {"tool_calls": named} if tools else reply
            history = own_rendering(template, [QUESTION, reply, *messages], tools)
        assert history.endswith(bridge)
        # A template may rewrite a past turn's empty thought and its end token, and nothing else.
        assert settled(turn + bridge) == settled(history)
        if "think" not in turn and not turn.endswith(("<|return|>", "<eos>")):
            assert turn + bridge == history


def settled(text):
    for word in ("<think>", "</think>", "<|return|>", "<|end|>", "<eos>", "<|im_end|>", "\n"):
        text = text.replace(word, "")
    return text


@pytest.mark.parametrize("name", EVERY_NAME)
def test_a_template_reads_its_own_turns_back_and_bridges_them_or_is_refused(name):
    def run():
        check(published(name, **THINKS), several=not name.startswith(ONE_CALL))

    if name.startswith("llava_next"):
        with pytest.raises(InputError, match=r"refuses this conversation|puts no end token"):
            run()
    elif name.startswith(NO_CALLS) or name == "lfm2":
        with pytest.raises(InputError, match="does not write tool calls"):
            run()
    else:
        run()


@pytest.mark.parametrize(
    "calls",
    [
        "[TOOL_CALLS] [{% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}, "
        '"id": "{{ c.id }}"}{{ "" if loop.last else ", " }}{% endfor %}]',
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
        "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
    ],
)
def test_mistrals_earlier_forms_which_give_each_call_an_id(calls):
    text = (
        "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
        "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id[8] }}{{ m.content }}"
        "[/TOOL_RESULTS]{% else %}{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}"
        "{{ eos_token }}{% endif %}{% endfor %}"
    )
    check(Template("mistral", tokenizer_for(text)), several=True)


@pytest.mark.parametrize(
    ("name", "end", "others"),
    [
        ("qwen3", "<|im_end|>", ""),
        ("llama3_1", "<|eot_id|>", ""),
        ("glm4moe", "<|user|>", "<|observation|>"),
        ("gptoss", "<|return|>", "<|call|>"),
        ("gemma4", "<turn|>", "<|tool_response>"),
        ("inkling", "<|content_model_end_sampling|>", ""),
        ("muse_spark", "<|eot|>", ""),
    ],
)
def test_a_sample_stops_at_the_end_of_a_turn_and_nowhere_else(name, end, others):
    template = published(name)
    assert [template.end_id] == ids_of(template, end)
    assert template.stop_ids == {*ids_of(template, f"{end}{others}<eos>")}


def test_a_config_cannot_make_the_end_of_a_thought_stop_a_sample():
    usual = published("inkling")
    declared = ids_of(usual, "<|end_message|>")
    assert Template("inkling", usual.tokenizer, end_ids=declared).stop_ids == usual.stop_ids
