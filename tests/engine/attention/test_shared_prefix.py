"""A prefix that micro-batches share is computed once, and changes no number."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude.engine.attention.tree import TokenSequence
from etude.engine.model.micro_batches import common_prefix, plan_shared_prefixes
from etude.engine.update.gradients import Loss, Objective, accumulate
from etude.episode import flatten
from etude.metrics import Metrics

import oracle
import tiny


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", *tiny.NEWER])
def test_gradients_are_plain_and_each_prompt_is_computed_once(kind):
    plain, groups = tiny.model(kind), tiny.groups(prompts=(70, 50), lengths=(14, 11, 9))
    policy, computed = tiny.policy(plain, token_budget=16), []
    table = policy.module.get_input_embeddings()
    table.register_forward_pre_hook(lambda _, given: computed.append(given[0].numel()))
    accumulate(policy, Objective([Loss(lambda batch: batch.logprobs.sum())]), groups, Metrics())
    assert computed == [69, 14, 11, 9, 49, 14, 11, 9]

    expected = [oracle.logprobs(plain, episode) for episode in flatten(groups)]
    torch.cat(expected).mean().backward()
    assert oracle.gradient_error(oracle.gradients(policy.module), oracle.gradients(plain)) < 1e-3
    torch.testing.assert_close(policy.logprobs(flatten(groups), 1.0), expected, atol=2e-4, rtol=0)


def test_a_start_that_all_share_wins_over_each_groups_own_when_it_saves_more():
    def batches(common, private):
        prompts = [(1,) * common + (group,) * private for group in (2, 2, 3, 3)]
        return [common_prefix([TokenSequence.predicting((*x, 0), [5, 6])]) for x in prompts]

    assert [(len(run), len(ids)) for run, ids in plan_shared_prefixes(batches(80, 5), 10)] == [
        (4, 80)
    ]
    assert [(len(run), len(ids)) for run, ids in plan_shared_prefixes(batches(20, 60), 10)] == [
        (2, 80)
    ] * 2
    assert plan_shared_prefixes(batches(2, 5), 10) == [(range(n, n + 1), None) for n in range(4)]


_IDS = st.lists(st.integers(0, 1), max_size=6)
_LINES = st.builds(
    lambda prompt, reply: TokenSequence.predicting([0, *prompt], reply), _IDS, _IDS
).filter(len)


@given(st.lists(st.lists(_LINES, min_size=1, max_size=3), max_size=6), st.integers(0, 2))
def test_every_line_goes_on_from_its_prefix_and_wants_nothing_in_it(batches, dummies):
    runs = plan_shared_prefixes([*map(common_prefix, batches)] + [None] * dummies, 0)
    runs, batches = [(run, ids or ()) for run, ids in runs], batches + [[]] * dummies
    assert [number for run, _ in runs for number in run] == [*range(len(batches))]
    for run, ids in runs:
        for line in (line for number in run for line in batches[number]):
            assert line.tokens[: len(ids)] == ids
            assert len(ids) <= min([len(line) - 1, *line.output_positions])
