"""Credit by turn, against returns worked by hand and a plain forward."""

import pytest
import torch

from etude.episode import flatten
from etude.errors import InputError
from etude.methods.ppo import PPOCredit

import acting
import oracle
import tiny


class Pays:
    """A move is its own reward, and one with a full stop ends the game."""

    def reset(self, seed):
        return "Name your pay.", {}

    def step(self, text):
        return "Paid.", float(text), text.endswith("."), False, {}


def half(completions, **_):
    return [0.5] * len(completions)


GAME = {"env.gym": Pays, "env.credit": "turn", "data.train": None, "rewards": None}
MOVES = [["1", "0", "2."], ["0", "3."], ["0."]]  # the first two have the same total


def credited(out, method, moves=MOVES, **changes):
    overrides = GAME | {"sample.prompts": 1, "sample.group_size": len(moves)} | changes
    with (
        acting.running(out, method, **overrides) as trainer,
        acting.saying(lambda episode: moves[episode.sample][acting.turn_of(episode)]),
    ):
        groups = trainer.method.credit(trainer.method.collect(trainer.run.take(1)))
        return trainer, flatten(groups), oracle.method_gradients(trainer, groups)


def by_turn(values, episodes):
    return [values(e)[[*turn.tokens]] for e in episodes for turn in e.turns if turn.by_policy]


@pytest.mark.parametrize("method", ["grpo", "rloo"])
def test_a_turn_is_pushed_by_its_discounted_return(method, tmp_path):
    overrides = {"rewards": [{"name": "env", "weight": 2}, half], "env.discount": 0.5}
    overrides |= {"grpo.average": "token", "grpo.kl_reward_coef": 0, "grpo.ratio": "token"}
    _, episodes, found = credited(tmp_path, method, **overrides)
    # The turns earn (2, 0, 4.5), (0, 6.5) and (0.5).
    returns = torch.tensor([3.125, 2.25, 4.5, 3.25, 6.5, 0.5])
    advantages = (returns - returns.mean()) / (returns.std() + 1e-4)
    if method == "rloo":  # an episode's own turns are no part of its baseline
        advantages = returns - torch.tensor([10.25 / 3] * 3 + [10.375 / 4] * 2 + [19.625 / 5])
    plain = tiny.model()
    turns = by_turn(lambda episode: oracle.logprobs(plain, episode), episodes)
    total = sum(a * turn.sum() for a, turn in zip(advantages, turns, strict=True))
    (-total / sum(map(len, turns))).backward()
    assert oracle.gradient_error(found, oracle.gradients(plain)) < 2e-4


def test_each_turn_pays_its_own_kl_penalty(tmp_path):
    overrides = {"sample.prompts": 1, "env.discount": 0.5, "grpo.kl_reward_coef": 0.1}
    with (
        acting.running(tmp_path, "dr_grpo", **GAME | overrides) as trainer,
        acting.saying(lambda episode: MOVES[episode.sample][acting.turn_of(episode)]),
    ):
        trainer.run.policy.module.load_state_dict((moved := tiny.model(seed=2)).state_dict())
        [episodes] = trainer.method.credit(trainer.method.collect(trainer.run.take(1)))
    drift = by_turn(
        lambda e: oracle.logprobs(moved, e) - oracle.logprobs(tiny.model(), e), episodes
    )
    a, b, c, d, e = (r - 0.1 * x.sum().item() for r, x in zip([1, 0, 2, 0, 3], drift, strict=True))
    returns = torch.tensor([a + b / 2 + c / 4, b + c / 2, c, d + e / 2, e])
    found = torch.stack([turn[0] for turn in by_turn(lambda e: e.advantages, episodes)])
    torch.testing.assert_close(found, returns - returns.mean(), atol=1e-3, rtol=0)


def test_equal_totals_are_a_signal_if_the_turns_differ(tmp_path):
    trainer, episodes, _ = credited(tmp_path / "a", "dapo", MOVES[:2])
    assert [episode.reward for episode in episodes] == [3, 3]
    assert all(episode.advantages.any() for episode in episodes)
    assert trainer.run.metrics.values()["groups/resampled"] == 0


@pytest.mark.parametrize(
    ("moves", "discount"),
    [([MOVES[0]] * 2, 0.5), ([["0", "0", "3."], ["3."]], 1), ([["0.1", "2."]] * 2, 1)],
)
def test_a_group_with_nothing_to_compare_has_no_signal(moves, discount, tmp_path):
    _, episodes, _ = credited(tmp_path, "grpo", moves, **{"env.discount": discount})
    assert not any(episode.advantages.any() for episode in episodes)


@pytest.mark.parametrize("credit", ["turn", "episode"])
def test_ppo_pays_a_turns_last_token_and_its_returns_pass_over_observations(credit, tmp_path):
    ppo = {"kl_reward_coef": 0, "discount": 0.5, "gae_lambda": 1}
    overrides = {"ppo": ppo, "env.credit": credit, "rewards": [{"name": "env", "weight": 2}, half]}
    _, [episode, *_], _ = credited(tmp_path, "ppo", **overrides)
    # "1", its end, "0", its end, "2", "." and its end
    earned = [0, 2, 0, 0, 0, 0, 4.5] if credit == "turn" else [0] * 6 + [6.5]
    returns = [sum(r * 0.5**k for k, r in enumerate(earned[t:])) for t in range(7)]
    mask = torch.tensor(episode.trainable)
    assert episode.credit[PPOCredit].returns[mask].tolist() == pytest.approx(returns)
    assert not episode.advantages[~mask].any()


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("dpo", {}, "env.credit would have no effect: dpo does not"),
        ("opd", {}, "env.credit would have no effect: opd does not"),
        ("sdpo", {"sdpo.hindsight": True}, "env.credit would have no effect: sdpo does not"),
        ("ppo", {"env.discount": 0.5}, "env.discount would have no effect: .*ppo.discount"),
        ("grpo", {"env.credit": None, "env.discount": 0.5}, "env.credit is not 'turn'"),
    ],
)
def test_credit_by_turn_is_refused_where_it_cannot_act(method, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        credited(tmp_path, method, **changes)
