"""Penalties, stops and metrics that go by length, on episodes of several turns."""

from itertools import count

import pytest

import acting
import tiny
from acting import Countdown

GAME = {"env.gym": Countdown, "data.train": None, "rewards": None, "sample.prompts": 1}


def nothing(completions, **_):
    return [0] * len(completions)


UNPAID = GAME | {"rewards": [nothing, {"name": "env", "weight": 0}]}


def moving(*moves):
    return lambda episode: moves[episode.sample][acting.turn_of(episode)]


def test_a_turn_that_was_cut_counts_although_the_episode_went_on(tmp_path):
    overrides = {"sample.max_new_tokens": 4, "ppo.missing_end_penalty": 2, "optim.passes": 1}
    episodes, row = acting.played(
        tmp_path, moving(["a", "b" * 9, "c"], "abc"), "ppo", **UNPAID | overrides
    )
    assert [episode.scoring.before_penalty for episode in episodes] == [-2, 0]
    assert row["completions/clipped_ratio"] == 0.5


def test_the_overlong_penalty_goes_by_the_nearer_of_a_turns_limit_and_the_episodes(tmp_path):
    overrides = {"sample.max_new_tokens": 20, "env.max_tokens": 120, "grpo.overlong_fraction": 0.5}
    moves = moving(["", "a" * 17, ""], ["a" * 9] * 3)
    episodes, _ = acting.played(tmp_path, moves, **UNPAID | overrides)
    # Between two turns are 26 tokens of the template's and the game's.
    assert [len(episode.completion_ids) for episode in episodes] == [72, 82]
    assert [episode.reward for episode in episodes] == pytest.approx([-8 / 10, -22 / 60])


def test_thinking_is_measured_in_each_turn_and_never_in_what_the_game_says(tmp_path):
    moves = ["<think>abc</think>a", "b", "<think>de"]
    _, row = acting.played(tmp_path, moves, **GAME)
    assert (row["thinking/mean_length"], row["thinking/closed_ratio"]) == (5 + 4, 0.5)


def test_one_turns_thinking_does_not_stop_the_next(tmp_path):
    moves = ["<think></think>a", "b" * 9, "<think></think>" + "c" * 50]
    [episode, _], _ = acting.played(tmp_path, moves, **GAME | {"sample.after_thinking": 30})
    lengths = [len(turn.tokens) for turn in episode.policy_turns]
    assert lengths[:2] == [4, 10]
    assert lengths[2] == 32


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("dapo", {"env.credit": "turn"}),
        ("rloo", {"env.credit": "turn"}),
        ("dpo", {}),
        ("opd", {"teacher.align": "bytes", "opd.reward_weight": 1}),
        ("opd", {}),
    ],
)
def test_a_whole_group_that_crashes_leaves_training_and_validation_finite(
    method, changes, tmp_path
):
    class Flaky(Countdown):
        def reset(self, seed, answer):
            assert answer != "1"
            return super().reset(seed)

    rows, numbers = tiny.ROWS[:3], count()
    overrides = {"env.gym": Flaky, "data.train": rows, "data.eval": rows, "sample.prompts": 3}
    with (
        acting.running(tmp_path, method, **GAME | overrides | changes) as trainer,
        acting.saying(lambda _: "a" * (next(numbers) % 5)),
    ):
        row = trainer.step() | trainer.validate()
    assert row["grad_norm"] > 0
    assert row["eval/env/crashes"] == pytest.approx(1 / 3)
    assert all(value == value for value in row.values())
