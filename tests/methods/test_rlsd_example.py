"""A published variant of GRPO fits in a short file that uses only the public interface."""

import re
from pathlib import Path

import pytest
import torch

import etude

import oracle
import tiny

EXAMPLE = Path(__file__).parents[2] / "examples" / "rlsd.py"
RLSD = f"{EXAMPLE}:RLSD"
SAMPLED = {"rewards": [tiny.varied], "sample.group_size": 4, "sample.max_new_tokens": 12}


def metrics(method, out, **changes):
    rows = etude.train(**tiny.settings(method, out, **SAMPLED | changes)).metrics
    return [{k: v for k, v in row.items() if not re.search("time|memory", k)} for row in rows]


def test_it_has_under_40_lines():
    assert len(EXAMPLE.read_text("utf-8").splitlines()) < 40


def test_with_no_mix_it_is_grpo(tmp_path):
    plain = metrics("grpo", tmp_path / "grpo")
    unmixed = metrics(RLSD, tmp_path / "rlsd", **{"rlsd.mix": 0})
    for expected, found in zip(plain, unmixed, strict=True):
        assert expected["grad_norm"] > 0
        assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rlsd.mix": 0.9, "rlsd.clip": 0.4, "rlsd.hint": r"Write \boxed{{answer}}."},
        {"sample.temperature": 0.7, "sample.top_k": 20},
        {"grpo.normalize_std": False},
    ],
    ids=["defaults", "rlsd", "sample", "grpo"],
)
def test_advantages_follow_the_formula_under_each_tables_settings(tmp_path, changes):
    mix, clip = changes.get("rlsd.mix", 0.5), changes.get("rlsd.clip", 0.2)
    hint = r"Write \boxed{5}." if "rlsd.hint" in changes else "The answer is 5."
    temperature = changes.get("sample.temperature", 1.0)
    loop = tiny.loop(RLSD, tmp_path, **SAMPLED | changes)
    task = loop.run.encode(etude.Task("2+3?", answer="5"))
    [group] = loop.method.credit(loop.method.collect([task]))

    module = tiny.model()
    told = tiny.tokenizer().encode(f"<turn>user\n2+3?\n{hint}<end>\n<turn>assistant\n")
    rewards = torch.tensor([episode.reward for episode in group])
    advantages = rewards - rewards.mean()
    if changes.get("grpo.normalize_std", True):
        advantages /= rewards.std()
    seen = []
    for episode, advantage in zip(group, advantages, strict=True):
        with torch.no_grad():
            delta = oracle.logprobs(module, episode, temperature, told)
            delta -= oracle.logprobs(module, episode, temperature)
        weights = (advantage.sign() * delta).exp().clamp(1 - clip, 1 + clip)
        expected = advantage * ((1 - mix) + mix * weights)
        torch.testing.assert_close(episode.advantages, expected, rtol=1e-3, atol=1e-5)
        seen += weights.tolist()
    assert (min(seen), max(seen)) == pytest.approx((1 - clip, 1 + clip))
    assert any(abs(weight - 1) < 0.9 * clip for weight in seen)


def test_the_weights_reach_the_gradient(tmp_path):
    [plain] = metrics("grpo", tmp_path / "grpo", steps=1)
    [mixed] = metrics(RLSD, tmp_path / "rlsd", steps=1)
    assert mixed["reward"] == plain["reward"]
    assert mixed["grad_norm"] != pytest.approx(plain["grad_norm"], rel=1e-3)


@pytest.mark.parametrize("answer", [{}, {"answer": None}, {"answer": ""}])
def test_a_row_with_no_answer_is_refused_before_training(tmp_path, answer):
    rows = [*tiny.ROWS, {"prompt": "Why?"} | answer]
    with pytest.raises(etude.InputError, match="RLSD needs an answer"):
        tiny.plan(RLSD, tmp_path, **SAMPLED | {"data.train": rows})
