"""An episode with thinking and a call, in each family's own chat format, through a whole step."""

import copy

import pytest
import torch
from published import call, published, tool
from torch.optim.optimizer import register_optimizer_step_pre_hook

from etude.data.chat.replies import split_thinking
from etude.episode import Task

import acting
import oracle
import tiny

THINKS = {"enable_thinking": True}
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
def test_the_ids_that_are_trained_were_sampled_and_the_two_agree(name, tmp_path):
    template = published(name, **THINKS)
    spelling, words = template.tokenizer, copy.deepcopy(template.tokenizer)
    words.add_tokens(["Why"])  # the policy spells it out, so encoding again would change the ids

    def turn(history, **reply):
        task = Task(
            history,
            tools=[tool("add", a="integer", b="integer")],
            reply={"role": "assistant"} | reply,
        )
        return [*template.encode(task, with_reply=True).reply_ids]

    asked = [{"role": "user", "content": "Q"}]
    calling = {"content": "", "reasoning_content": "Why.", "tool_calls": [call("add", a=2, b=3)]}
    told = [{"role": "assistant"} | calling, {"role": "tool", "name": "add", "content": "5"}]
    first = turn(asked, **calling)
    last = [turn(asked + told, content=answer) for answer in ("Why 5", "6")]

    def lines(episode):
        return spelling.decode(last[episode.sample] if episode.turns else first)

    def right(completions, **_):
        return [float(messages[-1]["content"] == "Why 5") for messages in completions]

    def made():
        eos = {"eos_token_id": words.eos_token_id, "max_position_embeddings": 4096}
        return tiny.model(vocab_size=len(words), **eos)

    overrides = {"model": made(), "tokenizer": words, "env.tools": [acting.add], "rewards": [right]}
    overrides |= (
        {"data.template_options": THINKS} if "enable_thinking" in words.chat_template else {}
    )
    overrides |= {"sample.prompts": 1, "sample.max_new_tokens": 200, "optim.max_grad_norm": 0}
    episodes, found = [], {}
    with acting.running(tmp_path, **overrides) as driver, acting.saying(lines, spelling, end=""):
        named = [*driver.run.policy.module.named_parameters()]
        driver.method.after_batch = lambda groups: episodes.extend(groups[0])
        with register_optimizer_step_pre_hook(
            lambda *_: found.update({key: p.grad.clone() for key, p in named})
        ):
            row = driver.step()

    plain, loss = made(), 0
    for episode, answer, advantage in zip(episodes, ("Why 5", "6"), (1, -1), strict=True):
        mask = torch.tensor(episode.trainable)
        assert torch.tensor(episode.completion_ids)[mask].tolist() == first + last[episode.sample]
        assert [m["content"] for m in episode.messages[-2:]] == ["5", answer]
        assert split_thinking(episode.text)[1].strip() == answer
        logprobs = oracle.logprobs(plain, episode)[mask]
        sampled = torch.tensor(episode.sampled.logprobs)[mask]
        torch.testing.assert_close(sampled, logprobs.detach(), atol=1e-4, rtol=0)
        loss -= advantage * 0.5 / (0.5**0.5 + 1e-4) * logprobs.mean() / 2
    loss.backward()
    assert oracle.gradient_error(found, oracle.gradients(plain)) < 1e-3
    assert row["sampling/sampling_logp_difference/mean"] < 1e-4
    assert (row["env/turns"], row["env/calls"], row["env/failed_calls"]) == (2, 1, 0)
