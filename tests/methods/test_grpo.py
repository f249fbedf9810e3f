import math

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from etude.episode import flatten

import oracle
import tiny

REWARDS = [[1.0, 0.0, 0.5], [2.0, 2.0, 2.0], [0.0, 3.0, -1.0]]


def scored_groups(rewards=REWARDS):
    groups = tiny.groups(prompts=(21, 13, 2))
    for group, values in zip(groups, rewards, strict=True):
        for episode, reward in zip(group, values, strict=True):
            episode.reward = reward
    return groups


def trl_gradients(plain, episodes, folder, **options):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    config = trl.GRPOConfig(
        folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none",
        num_generations=3, per_device_train_batch_size=9, max_completion_length=16,
        **options,
    )  # fmt: skip
    beta, config.beta = config.beta, 0.0  # so that it loads no reference of its own
    trainer = trl.GRPOTrainer(
        plain, tiny.varied, config, Dataset.from_list(tiny.ROWS), processing_class=tiny.tokenizer()
    )
    trainer.beta, trainer.current_gradient_accumulation_steps = beta, 1
    trainer.use_vllm = True  # only its importance correction is reached

    def padded(read, side="right"):
        return pad_sequence([torch.as_tensor(read(e)) for e in episodes], True, padding_side=side)

    rewards = torch.tensor(REWARDS)
    centred = rewards - rewards.mean(1, keepdim=True)
    scale = rewards.std(1, keepdim=True) + 1e-4 if options["scale_rewards"] == "group" else 1
    inputs = {
        "prompt_ids": padded(lambda e: e.task.prompt_ids, "left"),
        "prompt_mask": padded(lambda e: [1] * len(e.task.prompt_ids), "left"),
        "completion_ids": padded(lambda e: e.completion_ids),
        "completion_mask": padded(lambda e: [1] * e.token_count),
        "advantages": (centred / scale).flatten(),
        "old_per_token_logps": padded(lambda e: e.old_logprobs),
        "sampling_per_token_logps": padded(lambda e: e.sampler_logprobs),
        "ref_per_token_logps": padded(lambda e: e.extras["reference"]),
        "num_items_in_batch": torch.tensor(sum(e.token_count for e in episodes)),
    }
    loss = trainer._compute_loss(trainer.model.train(), inputs)
    loss.backward()
    return loss.item(), oracle.gradients(plain)


@pytest.mark.parametrize(("kl_coef", "normalize_std"), [(0.0, True), (0.3, False)])
@pytest.mark.parametrize(
    ("average", "loss_type"), [("sequence", "grpo"), ("token", "dapo"), ("constant", "dr_grpo")]
)
def test_the_gradient_equals_trls(average, loss_type, kl_coef, normalize_std, tmp_path):
    own = {
        "average": average,
        "normalize_std": normalize_std,
        "kl_coef": kl_coef,
        "clip_high": 0.28,
    }
    sample = {"sample.temperature": 0.8, "sample.max_new_tokens": 16}
    loop = tiny.loop("grpo", tmp_path / "run", grpo=own, **sample, **{"optim.passes": 2})
    loop.run.policy.token_budget = 30
    # The policy has moved away from the reference, the old policy and the sampler.
    start, plain, groups = tiny.model(), tiny.model(attention_dropout=0.0), scored_groups()
    with torch.no_grad():
        for parameter in plain.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
        loop.run.policy.module.load_state_dict(plain.state_dict())
        for episode in flatten(groups):
            now = oracle.logprobs(plain, episode, 0.8)
            episode.old_logprobs = now + 0.3 * torch.randn_like(now)
            episode.sampler_logprobs = (episode.old_logprobs + torch.randn_like(now)).tolist()
            episode.extras["reference"] = oracle.logprobs(start, episode, 0.8)

    loss, expected = trl_gradients(
        plain, flatten(groups), tmp_path / "trl", loss_type=loss_type, beta=kl_coef,
        temperature=0.8, epsilon_high=0.28, scale_rewards="group" if normalize_std else "none",
        vllm_importance_sampling_mode="token_truncate", vllm_importance_sampling_clip_max=2.0,
    )  # fmt: skip
    found = oracle.method_gradients(loop, loop.method.credit(groups))
    assert oracle.gradient_error(found, expected) < 1e-4
    metrics = loop.run.metrics.values()
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)
    assert metrics["clip_ratio/region_mean"] > 0.05


def test_a_group_without_signal_is_not_run_and_no_reference_is_loaded(tmp_path):
    loop, seen = tiny.loop("grpo", tmp_path), []
    embeddings = loop.run.policy.module.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    groups = scored_groups([[1, 1, 1], [0.1, 0.1, 0.1], [0, 1, 3]])
    oracle.method_gradients(loop, loop.method.credit(groups))
    assert seen == [3 * 1 + 14 + 1 + 9]
    assert not hasattr(loop.run, "reference")


def test_an_unscored_episode_is_out_of_the_baseline(tmp_path):
    loop = tiny.loop("grpo", tmp_path, grpo={"normalize_std": False})
    groups = loop.method.credit(scored_groups([[1, None, 3], [None, 5, None], [None] * 3]))
    assert [[e.advantages[0].item() for e in group] for group in groups] == [[-1, 1], [0], []]


@pytest.mark.parametrize(("minibatches", "passes", "scored"), [(1, 1, 0), (1, 3, 0), (3, 2, 8)])
def test_old_logprobs_are_those_before_the_first_update(
    minibatches, passes, scored, tmp_path, monkeypatch
):
    optim = {"optim.minibatches": minibatches, "optim.passes": passes, "optim.lr": 0.02}
    loop = tiny.loop("grpo", tmp_path, **optim, **{"sample.temperature": 0.7})
    episodes, extra, logprobs = [], [], loop.run.policy.logprobs
    monkeypatch.setattr(loop.method, "after_batch", lambda groups: episodes.extend(flatten(groups)))
    monkeypatch.setattr(loop.run.policy, "logprobs", lambda e, t: extra.extend(e) or logprobs(e, t))
    row = loop.step()

    assert loop.run.policy.version == minibatches * passes
    assert len(extra) == scored
    for episode in episodes:
        expected = oracle.logprobs(tiny.model(), episode, 0.7)
        torch.testing.assert_close(episode.old_logprobs, expected, atol=1e-4, rtol=0)
    assert row["sampling/sampling_logp_difference/mean"] < 1e-5
    assert (row["clip_ratio/region_mean"] > 0) == (minibatches * passes > 1)


@pytest.mark.parametrize("rank", [0, 4])
def test_it_learns_a_toy_task_and_the_kl_grows_from_zero(rank, tmp_path):
    def low_ids(completion_ids, **_):
        return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]

    changes = {"optim.lr": 0.01, "grpo.kl_coef": 0.001, "lora.rank": rank, "sample.group_size": 8}
    loop = tiny.loop("grpo", tmp_path, rewards=low_ids, steps=20, **changes)
    rows = [loop.step() for _ in range(20)]
    assert rows[-1]["reward"] > rows[0]["reward"] + 0.25
    assert math.isclose(rows[0]["kl"], 0, abs_tol=1e-8)
    assert rows[-1]["kl"] > 0.05
