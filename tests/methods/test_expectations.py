"""With four tokens and two steps every trajectory can be listed, so an expectation is exact."""

from itertools import product

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from etude.episode import Episode, Task

import oracle
import tiny

TASK = Task("cab", prompt_ids=(2, 0, 1))
TRAJECTORIES = [*product(range(4), repeat=2)]


def small(seed):
    return tiny.model(seed=seed, vocab_size=4)


def words():
    core = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2, "<end>": 3}, unk_token="a"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")


def episode(ids, reward=0.0):
    made = Episode(TASK)
    made.reward = reward
    made.append(ids, trainable=True)
    return made


def table(module):
    """[trajectories, steps] log-probs."""
    return torch.stack([oracle.logprobs(module, episode(ids)) for ids in TRAJECTORIES])


def expected_gradient(method, out, size=1, rewards=(0,) * 16, **changes):
    """Under the policy `small(1)`, whose reference or teacher is `small(0)`."""
    changes |= {"model": small(0), "tokenizer": words(), "sample.importance_cap": 0}
    loop = tiny.loop(method, out, **changes)
    loop.run.policy.module.load_state_dict(small(1).state_dict())
    chances, total = table(small(1)).detach().sum(1).exp(), {}
    for group in product(range(16), repeat=size):
        groups = loop.method.credit([[episode(TRAJECTORIES[n], rewards[n]) for n in group]])
        for name, gradient in oracle.method_gradients(loop, groups).items():
            total[name] = total.get(name, 0) + chances[[*group]].prod() * gradient
    return total


def sequence_kl(p, q):
    return (p.sum(1).exp() * (p - q).sum(1)).sum()


def per_position_kl(p, q):
    """With the prefixes held fixed. Each first token is listed four times."""
    first = (p[:, 0].exp() * (p - q)[:, 0]).sum() / 4
    return first + (p[:, 0].detach().exp() * p[:, 1].exp() * (p - q)[:, 1]).sum()


def exact(objective):
    objective(table(policy := small(1)), table(small(0)).detach()).backward()
    return oracle.gradients(policy)


@pytest.mark.slow
def test_rloo_follows_the_expected_reward_less_the_sequence_kl(tmp_path):
    rewards = [(n * 7) % 5 / 2 for n in range(16)]
    found = expected_gradient("rloo", tmp_path, 2, rewards, grpo={"kl_reward_coef": 0.3})
    wanted = exact(lambda p, q: 0.3 * sequence_kl(p, q) - p.sum(1).exp() @ torch.tensor(rewards))
    assert oracle.gradient_error(found, wanted) < 1e-4


@pytest.mark.parametrize(
    ("discount", "right", "wrong"),
    [(0, per_position_kl, sequence_kl), (1, sequence_kl, per_position_kl)],
)
def test_sampled_opd_follows_the_kl_that_its_discount_names(discount, right, wrong, tmp_path):
    overrides = {"opd": {"divergence": "sampled", "discount": discount}, "teacher.model": small(0)}
    overrides["teacher.tokenizer"] = words()
    found = expected_gradient("opd", tmp_path, **overrides)
    assert oracle.gradient_error(found, exact(lambda p, q: right(p, q) / 2)) < 1e-4
    assert oracle.gradient_error(found, exact(lambda p, q: wrong(p, q) / 2)) > 0.05


def test_the_kl_term_follows_the_per_position_reverse_kl(tmp_path):
    found = expected_gradient("grpo", tmp_path, grpo={"kl_coef": 0.6})
    assert oracle.gradient_error(found, exact(lambda p, q: 0.6 * per_position_kl(p, q) / 2)) < 1e-4
