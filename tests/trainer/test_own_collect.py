"""Methods that make episodes in a `collect` of their own."""

import random

import pytest
import torch

import etude
from etude.episode import flatten

import oracle
import tiny

TOOL = tiny.tokenizer().encode("\\boxed{1}", add_special_tokens=False)
HELD_OUT = {"data.eval": tiny.ROWS[:3], "rewards": [tiny.varied]}


class Reinforce(etude.Method):
    def losses(self):
        return [etude.Loss(lambda batch: -(batch.logprobs * self.importance_weights(batch)).sum())]


def validation(collect, tmp_path, **changes):
    kind = type("Own", (Reinforce,), {"collect": collect} if collect else {})
    loop = tiny.loop(kind, tmp_path / str(id(collect)), **HELD_OUT | changes)
    loop.method.kept = {"episodes": []}
    return {k: v for k, v in loop.validate().items() if "time" not in k}, loop


def test_it_is_validated_on_all_its_turns_and_no_reward_reads_the_tool(tmp_path):
    def collect(self, tasks):
        groups = self.run.sample(tasks)
        for episode in flatten(groups):
            episode.append(TOOL, trainable=False)
        self.run.extend(flatten(groups))
        self.run.score(groups)
        return groups

    def paid(completions, **_):
        return [float("boxed" in str(text)) for text in completions]

    row, _ = validation(collect, tmp_path, rewards=[paid], **{"eval.max_new_tokens": 3})
    assert (row["eval/completions/mean_length"], row["eval/reward"]) == (6, 0)


def test_what_it_keeps_takes_or_passes_over_changes_neither_validation_nor_the_run(tmp_path):
    def collect(self, tasks):
        groups = self.run.sample([*tasks, *self.run.take(2)])
        self.run.score(groups)
        self.kept["episodes"] += flatten(groups)
        self.calls = 1
        self.run.stop("enough")
        return [[max(group, key=lambda episode: episode.reward)] for group in groups]

    row, loop = validation(collect, tmp_path, **{"eval.samples": 4})
    usual, _ = validation(None, tmp_path, **{"eval.samples": 4})
    assert row["eval/reward"] == usual["eval/reward"]
    assert (loop.method.kept, hasattr(loop.method, "calls")) == ({"episodes": []}, False)
    assert (loop.run.stream.position, loop.run.stop_reason) == (0, None)


def test_held_out_rows_are_never_trained_on_wherever_it_keeps_them(tmp_path, caplog):
    elsewhere, trained = [], []

    def collect(self, tasks):
        groups = self.run.sample(tasks)
        self.buckets[0].append(self.dice.random())
        elsewhere.extend(groups)
        return [*elsewhere]

    members = {"collect": collect, "after_batch": lambda self, groups: trained.extend(groups)}
    rows = {"data.eval": [{"prompt": "held out"}]}
    loop = tiny.loop(type("Own", (Reinforce,), members), tmp_path, **HELD_OUT | rows)
    loop.method.buckets, loop.method.dice = [[], []], random.Random(0)
    loop.validate()
    loop.step()
    assert loop.method.buckets == [[random.Random(0).random()], []]
    assert len(prompts := [episode.task.prompt for episode in flatten(trained)]) == 12
    assert "held out" not in prompts
    assert "kept episodes of validation rows" in caplog.text


def test_one_that_scores_nothing_is_validated_as_usual(tmp_path):
    usual, _ = validation(None, tmp_path)
    assert validation(lambda self, tasks: self.run.sample(tasks), tmp_path)[0] == usual


def test_one_that_cannot_take_validations_groups_is_told_why(tmp_path):
    def in_pairs(self, tasks):
        return [[group[0], group[1]] for group in self.run.sample(tasks)]

    with pytest.raises(IndexError, match=r"groups of eval\.samples"):
        validation(in_pairs, tmp_path)


def test_asking_for_the_same_samples_again_draws_new_ones_reproducibly(tmp_path):
    def drawn(name):
        run = tiny.loop("grpo", tmp_path / name).run
        tasks = run.take(2)
        episodes = flatten(run.sample(tasks) + run.sample(tasks) + run.sample([tasks[0]] * 2))
        forks = [etude.Episode(tasks[0]), etude.Episode(tasks[0])]
        for fork in forks:
            fork.append(TOOL, trainable=False)
        run.extend(forks)
        return [tuple(episode.completion_ids) for episode in episodes + forks]

    assert len({*(first := drawn("one"))}) == 26
    assert drawn("two") == first


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_tokens_from_the_data_have_an_importance_weight_of_one(level, tmp_path):
    loop = tiny.loop(Reinforce, tmp_path, **{"sample.importance_level": level})
    episodes, plain = flatten(groups := loop.run.sample(loop.run.take(2))), tiny.model()
    for episode in episodes:
        episode.append(TOOL, trainable=True)
    loop.run.keep_old_logprobs(episodes)
    (-torch.cat([oracle.logprobs(plain, episode) for episode in episodes]).mean()).backward()
    found = oracle.method_gradients(loop, groups)
    assert oracle.gradient_error(found, oracle.gradients(plain)) < 2e-4
