"""In bf16 a step learns what it does in fp32, and rounding is never taken for a moved policy."""

from dataclasses import replace

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import etude
from etude.config.catalog import METHODS
from etude.engine.decode.request import Ending

import tiny

LENGTH = 300
SEQUENCE = {"sample.importance_level": "sequence", "sample.importance_cap": 1e6}


def logits(completion_ids, **_):
    """Scores over a few units, which PPO's default KL weight is for. That weight also scales the
    reference's rounding, which beside scores from 0 to 1 is a sixth of this model's gradient."""
    return [6 * score - 3 for score in tiny.varied(completion_ids)]


CASES = {name: (name, {}) for name in METHODS} | {
    "rloo, lora": ("rloo", {"lora.rank": 4}),
    "rloo, top-p": ("rloo", {"sample.top_p": 0.9}),
    "gspo, KL in the reward": ("gspo", {"grpo.kl_reward_coef": 0.01}),
    "grpo, KL in the loss": ("grpo", {"grpo.kl_coef": 0.1}),
    "opd, discounted": ("opd", {"opd": {"divergence": "sampled", "discount": 0.5}}),
    "sdpo with rloo": (
        "sdpo",
        {"sdpo.grpo_weight": 0.5, "grpo": {"ratio": "sequence", "kl_reward_coef": 0.01}},
    ),
    "ppo": ("ppo", {"rewards": logits}),
    "ppo, critic model": ("ppo", {"rewards": logits, "ppo.critic": "copy"}),
    "ppo, no KL": ("ppo", {"ppo.kl_reward_coef": 0}),
}


class Replay:
    """Samples of full length the first time, and the same ones in any later run."""

    def __init__(self):
        self.player = self.first = None

    def __getattr__(self, name):
        return getattr(self.player, name)

    def play(self, episodes, sampling, _):
        if self.first is None:
            replace(self.sampler, ending=Ending()).extend(episodes, sampling)
            self.first = episodes
            return
        for episode, first in zip(episodes, self.first, strict=True):
            episode.append(first.completion_ids, trainable=True, logprobs=first.sampler_logprobs)
            episode.kept_ids, episode.truncated = first.kept_ids, first.truncated


def step(method, out, replay, **changes):
    """The gradient that the optimiser is given, and the step's metrics."""
    own = {"sample.prompts": 2, "optim.max_grad_norm": 0, "optim.passes": 1}
    if method == "sft":
        own["data.train"] = [{"prompt": "Count.", "completion": str([*range(100)])[:LENGTH]}] * 2
    else:
        own["sample.max_new_tokens"] = LENGTH
    loop, found = tiny.loop(method, out, **own | changes), []
    replay.player, loop.run.player = loop.run.player, replay

    def keep(optimizer, *_):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        found.extend(p.grad.flatten().clone() for p in parameters if p.grad is not None)

    with register_optimizer_step_pre_hook(keep):
        row = loop.step()
    assert row["completions/mean_length"] >= LENGTH
    return torch.cat(found), row


@pytest.mark.parametrize("case", CASES)
def test_a_steps_gradient_in_bf16_is_that_in_fp32_and_nothing_is_clipped(case, tmp_path):
    (method, changes), replay = CASES[case], Replay()
    wide, _ = step(method, tmp_path / "fp32", replay, **changes)
    narrow, row = step(method, tmp_path / "bf16", replay, precision="bf16", **changes)
    assert 0 < (narrow - wide).norm() / wide.norm() < 0.08
    moved = {key: row[key] for key in row if key.startswith("clip_ratio/") or key == "approx_kl"}
    assert not any(moved.values())
    assert moved or method in ("sft", "opd", "sdpo", "dpo")


@pytest.mark.parametrize("changes", [SEQUENCE, {"grpo.kl_reward_coef": 0.01}])
def test_the_first_of_several_updates_has_a_ratio_of_exactly_1(changes, tmp_path):
    """Each of these has the old log-probs found by a pass of their own."""
    loop = tiny.loop("gspo", tmp_path, precision="bf16", optim={"passes": 2, "lr": 1e-3}, **changes)
    seen, per_token = [], loop.method._per_token

    def watched(batch):
        seen.append((loop.run.policy.version, torch.equal(batch.logprobs, batch.old_logprobs)))
        return per_token(batch)

    loop.method._per_token, loop.run.policy.token_budget = watched, 20
    loop.step()
    assert {*seen} == {(0, True), (1, False)}


def test_large_values_are_not_clipped_for_rounding(tmp_path):
    loop = tiny.loop("ppo", tmp_path, precision="bf16", **{"optim.passes": 1})
    torch.nn.init.normal_(loop.method._critic._head.weight, std=100)
    loop.run.policy.token_budget = 20
    assert loop.step()["clip_ratio/value"] == 0


def test_old_logprobs_that_a_method_sets_are_used(tmp_path):
    class OffPolicy(etude.Method):
        def credit(self, groups):
            episodes = [episode for group in groups for episode in group]
            self.run.keep_old_logprobs(episodes)
            for episode in episodes:
                episode.old_logprobs = episode.old_logprobs - 1
            return groups

        def losses(self):
            return [etude.Loss(lambda batch: (batch.logprobs - batch.old_logprobs).sum())]

    assert tiny.loop(OffPolicy, tmp_path).step()["loss"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("where", ["reward", "method", "no_grad", "inference_mode"])
def test_the_update_turns_gradients_on(where, tmp_path):
    from etude.methods.grpo import GRPO

    def careless(completion_ids, **_):
        torch.set_grad_enabled(False)
        return tiny.varied(completion_ids)

    class Careless(GRPO):
        def before_update(self, groups):
            torch.set_grad_enabled(False)

    expected = etude.train(**tiny.settings("grpo", tmp_path / "plain")).metrics[-1]["grad_norm"]
    own = {"reward": {"rewards": careless}, "method": {"method": Careless}}.get(where, {})
    settings = tiny.settings("grpo", tmp_path / where) | own
    with getattr(torch, where, torch.enable_grad)():
        assert etude.train(**settings).metrics[-1]["grad_norm"] == expected > 0
