"""An agent with real chat formats, and in a run that is resumed."""

import copy
import json

import pytest
import torch
from published import call, published, tool

import etude
from etude.episode import Task, flatten

import acting
import tiny
from calling import client, forking, say, user

pytestmark = pytest.mark.xdist_group("agent")

FAMILIES = [
    "qwen3",
    "qwen3_5_think",
    "llama3_1",
    "mistral_medium_3_5",
    "glm4moe",
    "gemma4",
    "gptoss",
]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_is_continued_by_its_ids_and_a_fork_reads_as_the_template_writes(name, tmp_path):
    template, tools = published(name, enable_thinking=True), [tool("add", a="integer")]
    spelling, words = template.tokenizer, copy.deepcopy(template.tokenizer)
    words.add_tokens(["Why"])  # the policy spells it out, so encoding again would change the ids
    calling = {"role": "assistant", "content": "", "tool_calls": [call("add", a=2)]}
    result = {"role": "tool", "name": "add", "content": "5"}

    def turn(history, reply):
        return template.encode(Task(history, tools=tools, reply=reply), with_reply=True).reply_ids

    first = turn([user("Q")], calling | {"reasoning_content": "Why."})
    last = turn([user("Q"), calling, result], {"role": "assistant", "content": "Why 5"})

    def agent(row, url, key):
        with client(url, key) as api:
            reply = say(api, user("Q"), tools=tools)
            [made] = reply.tool_calls
            back = [{"role": "assistant", "tool_calls": [made]}]
            back.append({"role": "tool", "tool_call_id": made.id, "content": "5"})
            answers = [say(api, user(text), *back, tools=tools).content for text in "QR"]
        return json.loads(made.function.arguments) == {"a": 2} and answers == ["Why 5"] * 2

    def lines(episode):
        return spelling.decode(last if episode.turns else first)

    sizes = {"vocab_size": len(words), "max_position_embeddings": 4096}
    overrides = {"model": tiny.model(eos_token_id=words.eos_token_id, **sizes), "tokenizer": words}
    overrides |= {"env.agent": agent, "rewards": None, "sample.max_new_tokens": 200}
    if "enable_thinking" in words.chat_template:
        overrides["data.template_options"] = {"enable_thinking": True}
    with acting.running(tmp_path, **overrides) as driver, acting.saying(lines, spelling, end=""):
        [episode] = flatten(driver.run.sample(driver.run.take(1), 1))

    assert (episode.interaction.outcome.value, len(episode.branches)) == (1, 2)
    trained = torch.tensor(episode.completion_ids)[torch.tensor(episode.trainable)]
    assert trained.tolist() == [*first, *last, *last]
    numbered = calling | {"tool_calls": [call("add", a=2) | {"id": "call00000"}]}
    assert words.decode(episode.branches[1].task.prompt_ids) == words.apply_chat_template(
        [user("R"), numbered, result | {"tool_call_id": "call00000"}],
        tools=tools,
        add_generation_prompt=True,
        tokenize=False,
        enable_thinking=True,
    )


def test_in_lockstep_a_resumed_run_is_the_same(tmp_path):
    def train(out, steps):
        overrides = {"env.agent": forking, "rewards": None, "env.lockstep": True, "steps": steps}
        return etude.train(
            **acting.settings(tmp_path / out, **overrides, **{"sample.max_new_tokens": 6})
        )

    train("parts", 1)
    runs = train("parts", 2), train("whole", 2)
    assert all(row["grad_norm"] > 0 for row in runs[1].metrics)
    assert len({(run.model / "model.safetensors").read_bytes() for run in runs}) == 1
