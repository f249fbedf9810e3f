"""Top-p and top-k in training."""

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from etude.config.catalog import METHODS
from etude.episode import flatten

import oracle
import tiny


@pytest.mark.parametrize("method", [name for name in METHODS if name not in tiny.STORED])
def test_the_first_importance_ratio_is_one(method, tmp_path):
    overrides = {"opd": {"divergence": "sampled", "discount": 0.5}} if method == "opd" else {}
    sample = {"sample.top_p": 0.6, "sample.temperature": 0.8, "optim.minibatches": 2}
    row = tiny.loop(method, tmp_path, **sample, **overrides).step()
    assert row["sampling/sampling_logp_difference/mean"] < 1e-5
    assert row["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-5)
    assert row["grad_norm"] > 0


@pytest.mark.parametrize("kind", ["llama", "jamba"])
def test_ratios_use_the_ids_that_were_kept_and_the_kl_uses_them_all(kind, tmp_path, small_pieces):
    changes = {"sample.top_p": 0.7, "sample.top_k": 40, "optim.passes": 2}
    options = {"kl_coef": 0.5, "average": "token", "clip_low": 1, "clip_high": 1e6}
    loop = tiny.loop("grpo", tmp_path, model=tiny.model(kind), grpo=options, **changes)
    groups = loop.method.collect(loop.run.stream.take(2))
    episodes = flatten(groups)
    episodes[0].append([7, 8], trainable=False)
    loop.run.extend(episodes[:1])
    loop.run.keep_old_logprobs(flatten(groups := loop.method.credit(groups)))

    # The policy moves so far that a nucleus worked out again would be another one.
    start, plain, terms = tiny.model(kind), tiny.model(kind), []
    for parameter in plain.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    loop.run.policy.module.load_state_dict(plain.state_dict())
    loop.run.policy.version += 1
    for episode in episodes:
        mask = torch.tensor(episode.trainable)
        ids, then = (
            torch.tensor(episode.completion_ids)[mask, None],
            oracle.logits(start, episode)[mask].detach(),
        )
        warped = TopPLogitsWarper(0.7)(None, TopKLogitsWarper(40)(None, then))
        now = oracle.logits(plain, episode)[mask]
        kept = now.masked_fill(warped.isneginf(), -torch.inf).log_softmax(-1)
        ratio = (kept.gather(1, ids) - warped.log_softmax(-1).gather(1, ids)).exp()
        gap = (then.log_softmax(-1) - now.log_softmax(-1)).gather(1, ids)
        terms.append(ratio * (0.5 * (gap.exp() - gap - 1) - episode.advantages[0]))
    torch.cat(terms).mean().backward()
    assert (
        oracle.gradient_error(oracle.method_gradients(loop, groups), oracle.gradients(plain)) < 2e-4
    )


def test_a_nucleus_is_cut_at_the_ids_that_can_be_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr("etude.run_state.MAX_KEPT", 20)
    loop = tiny.loop("grpo", tmp_path, **{"sample.top_p": 0.99})
    episodes = flatten(loop.run.sample(loop.run.stream.take(1)))
    assert {len(ids) for episode in episodes for ids in episode.sampled.kept_ids.values()} == {20}
    assert loop.step()["sampling/sampling_logp_difference/mean"] < 1e-5


def test_sampled_opd_compares_the_whole_distributions(tmp_path):
    changes = {"teacher.model": tiny.model(), "opd.divergence": "sampled", "sample.top_k": 3}
    for discount in (0, 0.5):
        row = tiny.loop(
            "opd", tmp_path / str(discount), **changes, **{"opd.discount": discount}
        ).step()
        assert row["teacher_kl"] == pytest.approx(0, abs=1e-5)
        assert row["grad_norm"] < 1e-3
