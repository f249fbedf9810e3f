"""A rollout that knows no method, under methods that know no rollout. Also the ranks' program."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

import etude
from etude.engine import ranks
from etude.engine.parallel import sharding
from etude.episode import flatten
from etude.rollouts.rollout import Rollout, Speak

import acting
import launching
import oracle
import tiny


class TwoTurns(Rollout):
    """With three for the second task, so that ranks take different numbers."""

    def script(self, episode, sampling):
        yield Speak(5)
        for _ in range(1 + (episode.task.position == 1)):
            echo = [40, episode.completion_ids[-1], *range(41, 43 + episode.sample)]
            episode.hear(echo, [{"role": "user", "content": "Again."}])
            yield Speak()


def own_logprobs(module, episode):
    return oracle.logprobs(module, episode)[torch.tensor(episode.trainable)]


def grpo_loss(plain, groups):
    total = 0
    for group in groups:
        rewards = torch.tensor(tiny.varied([episode.completion_ids for episode in group]))
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        total -= sum(
            a * own_logprobs(plain, e).sum() for a, e in zip(advantages, group, strict=True)
        )
    return total


def ppo_loss(plain, groups):
    """With the critic at 0 and no KL, a token's advantage is the reward, decayed by λ."""
    total = 0
    for episode in flatten(groups):
        [reward], logprobs = tiny.varied([episode.completion_ids]), own_logprobs(plain, episode)
        total -= (reward * 0.9 ** torch.arange(len(logprobs)).flip(0) * logprobs).sum()
    return total


def opd_loss(plain, groups):
    teacher, total = tiny.model("qwen3", seed=1), 0
    for episode in flatten(groups):
        p, q = (oracle.logits(m, episode).log_softmax(-1) for m in (plain, teacher))
        total += (p.exp() * (p - q.detach())).sum(-1)[torch.tensor(episode.trainable)].sum()
    return total


def discounted_opd_loss(plain, groups):
    """What the policy is told is no step of the discount."""
    teacher, total = tiny.model("qwen3", seed=1), 0
    for episode in flatten(groups):
        logprobs = own_logprobs(plain, episode)
        gaps = (own_logprobs(teacher, episode) - logprobs).detach()
        for t, logprob in enumerate(logprobs):
            total -= (gaps[t:] * 0.8 ** torch.arange(len(gaps) - t)).sum() * logprob
    return total


CASES = {
    "grpo": ("grpo", {"grpo.average": "token"}, grpo_loss),
    "ppo": (
        "ppo",
        {"ppo": {"kl_reward_coef": 0, "whiten": False, "gae_lambda": 0.9}, "optim.passes": 1},
        ppo_loss,
    ),
    "opd": ("opd", {}, opd_loss),
    "sampled opd": (
        "opd",
        {"opd": {"divergence": "sampled", "discount": 0.8}},
        discounted_opd_loss,
    ),
}


def check(case, folder):
    method, changes, loss = CASES[case]
    own = {"data.eval": tiny.ROWS[:3], "optim.max_grad_norm": 0, "optim.token_budget": 40}
    loop = tiny.loop(method, folder / case, **own | changes, **{"sample.max_new_tokens": 7})
    loop.run.player.rollout = TwoTurns()
    if method == "ppo":
        for parameter in loop.method._critic._head.parameters():
            parameter.data.zero_()

    trained, validated, found = [], [], {}
    loop.method.after_batch = trained.extend
    validate = loop.method.validate
    loop.method.validate = lambda tasks, groups: (validated.extend(groups), validate(tasks, groups))

    def keep(*_):
        named = loop.run.policy.module.named_parameters()
        found.update({name: sharding.whole(p.grad).clone() for name, p in named})

    with register_optimizer_step_pre_hook(keep):
        loop.step()
    row, groups, plain = loop.validate(), ranks.pooled(trained), tiny.model()
    (loss(plain, groups) / sum(e.token_count for e in flatten(groups))).backward()
    assert oracle.gradient_error(found, oracle.gradients(plain)) < 2e-4

    held_out = flatten(ranks.pooled(validated))
    assert (len(groups), len(held_out)) == (3, 3)
    for episode in flatten(groups) + held_out:
        turns = [True, False, True] + [False, True] * (episode.task.position == 1)
        assert [turn.by_policy for turn in episode.turns] == turns
    lengths = [episode.token_count for episode in held_out]
    assert row["eval/completions/mean_length"] == pytest.approx(sum(lengths) / 3)
    if method != "opd":
        rewards = tiny.varied([episode.completion_ids for episode in held_out])
        assert row["eval/reward"] == pytest.approx(sum(rewards) / 3)
    return sorted(episode.completion_ids for episode in flatten(groups))


class BestTwo(etude.Method):
    """With one sample of one validation row, it fails on the first rank alone, and midway."""

    def collect(self, tasks):
        groups = [[group[0], group[1]] for group in self.run.sample(tasks)]
        self.run.extend(flatten(groups))
        return groups

    def losses(self):
        return [etude.Loss(lambda batch: -batch.logprobs.sum())]


def validate_despite_a_failure(folder):
    loop = tiny.loop(BestTwo, folder / "failing", **{"data.eval": tiny.ROWS[:1]})
    return loop.validate()["eval/completions/mean_length"]


class Brittle(acting.Countdown):
    """Games of unequal length, of which one crashes."""

    def reset(self, seed, n):
        self.left, self.breaks = 1 + n, n == 2
        return f"Game {seed % 97}."

    def step(self, text):
        return 1 / 0 if self.breaks else super().step(text)


def play_games(folder):
    """A step's gradient norm and figures, which do not depend on the number of ranks."""
    own = {"env.gym": Brittle, "data.train": [{"n": n} for n in range(3)], "rewards": None}
    own |= {"sample.prompts": 3, "sample.group_size": 4, "sample.max_new_tokens": 5}
    with acting.running(folder / "games", **own) as driver:
        row = driver.step()
    return [row[key] for key in ("env/turns", "env/crashes", "reward", "grad_norm")]


def rebalance():
    """Returns what this rank ends with, and how many items it was sent."""
    arrived = []
    Parcel.arrived = arrived.append
    own = [Parcel(n) for n in ([9, 7, 1, 2], [3])[ranks.rank()]]
    return [x.n for x in ranks.rebalanced(own, lambda x: x.n, lambda x: x.n)], arrived


class Parcel:
    def __init__(self, n):
        self.n = n

    def __setstate__(self, state):
        self.n = state["n"]
        Parcel.arrived(self.n)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    launching.start(__file__, 2, folder := tmp_path_factory.mktemp("turns"))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


pytestmark = pytest.mark.xdist_group("turns")


@pytest.mark.parametrize("case", CASES)
def test_turns_give_a_plain_gradient_and_are_validated_on_one_rank_and_two(
    case, tmp_path, on_two_ranks
):
    assert check(case, tmp_path) == on_two_ranks[0][case] == on_two_ranks[1][case]


def test_a_group_is_sent_only_to_the_rank_that_takes_it(on_two_ranks):
    assert [own["rebalanced"] for own in on_two_ranks] == [[[2, 9], []], [[1, 3, 7], [1, 7]]]


def test_a_collect_that_fails_on_one_rank_is_left_out_on_all(on_two_ranks, tmp_path):
    assert [own["length"] for own in on_two_ranks] == [validate_despite_a_failure(tmp_path)] * 2


def test_games_of_any_length_or_that_crash_are_the_same_on_two_ranks(on_two_ranks, tmp_path):
    alone = play_games(tmp_path)
    assert alone[:2] == pytest.approx([4 / 3, 1 / 3])
    assert alone[3] > 0
    assert [own["games"] for own in on_two_ranks] == [pytest.approx(alone, rel=1e-4)] * 2


if __name__ == "__main__":
    rank, size, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    results = {case: check(case, folder) for case in CASES} | {"rebalanced": rebalance()}
    results["length"] = validate_despite_a_failure(folder)
    results["games"] = play_games(folder)
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
