import pytest
import torch
from datasets import Dataset

from etude.episode import flatten

import oracle
import peers
import tiny


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"length_normalize": True}, {"loss_type": ["sigmoid_norm"]}),
        ({"nll_coef": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3]}),
    ],
    ids=str,
)
def test_the_gradient_equals_trls_and_ties_are_dropped(ours, theirs, tmp_path, small_pieces):
    from trl import DPOConfig, DPOTrainer

    changes = {"dpo": ours | {"beta": 0.7}, "optim.token_budget": 8}
    loop = tiny.loop("dpo", tmp_path / "run", **changes)
    plain, groups = peers.moved(loop)
    episodes = [groups[0][0], groups[2][1], groups[0][1], groups[2][2]]  # the best, then the worst
    trainer = DPOTrainer(
        plain,
        tiny.model(),
        DPOConfig(tmp_path / "trl", **peers.PLAIN, beta=0.7, **theirs),
        train_dataset=Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
        processing_class=tiny.tokenizer(),
    )
    inputs = {
        "input_ids": lambda e: [*e.task.prompt_ids, *e.completion_ids],
        "attention_mask": lambda e: [1] * (len(e.task.prompt_ids) + e.token_count),
        "completion_mask": lambda e: [0] * len(e.task.prompt_ids) + [1] * e.token_count,
    }
    inputs = {name: peers.padded(episodes, read) for name, read in inputs.items()}
    (loss := trainer._compute_loss(trainer.model.train(), inputs, False)).backward()

    found = oracle.method_gradients(loop, loop.method.credit(groups))
    assert oracle.gradient_error(found, oracle.gradients(plain)) < 1e-4
    metrics = loop.run.metrics.values()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert (metrics["dpo/dropped_ties"], metrics["dpo/score_margin"]) == (1, 2.5)
    for name in ("rewards/margins", "rewards/accuracies") if "length_normalize" not in ours else ():
        assert metrics[name] == pytest.approx(trainer._metrics["train"][name][0], abs=1e-4)


def test_importance_weights_scale_each_token_s_gradient_and_entropy_is_a_bonus(tmp_path):
    loop = tiny.loop("dpo", tmp_path, dpo={"entropy_coef": 0.2})
    plain, groups = peers.moved(loop, mismatch=1.0)
    pairs, total = loop.method.credit(groups), 0
    for pair in pairs:
        logprobs = [oracle.logprobs(plain, episode) for episode in pair]
        best, worst = (
            (lp - e.extras["reference"]).sum() for lp, e in zip(logprobs, pair, strict=True)
        )
        pull = 0.1 * torch.sigmoid(0.1 * (worst - best)).detach() / len(pairs)
        for sign, side, episode in zip((-1, 1), logprobs, pair, strict=True):
            weights = (episode.old_logprobs - torch.tensor(episode.sampled.logprobs)).exp()
            total += sign * pull * (weights.clamp(max=2) * side).sum()
    logits = torch.cat([oracle.logits(plain, episode) for episode in flatten(pairs)])
    (total - 0.2 * torch.distributions.Categorical(logits=logits).entropy().mean()).backward()
    assert (
        oracle.gradient_error(oracle.method_gradients(loop, pairs), oracle.gradients(plain)) < 1e-4
    )


def test_a_batch_of_ties_takes_no_step(tmp_path):
    row = tiny.loop("dpo", tmp_path, rewards=lambda prompts, **_: [1] * len(prompts)).step()
    assert (row["dpo/dropped_ties"], row["updates/no_signal"]) == (3, 1)
