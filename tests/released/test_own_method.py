"""A method that uses every hook, and all of `run` and `Batch`, that the released manual shows."""

import json
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import etude

pytestmark = pytest.mark.usefixtures("workplace")

TOOL = [5, 6, 7]  # what the environment says between the turns
HOOKS = [
    "unused", "check", "check_task", "check_data", "notes", "extra_memory",
    "other_prompts", "setup", "parameter_groups", "collect", "credit", "losses", "has_signal",
    "before_update", "after_update", "after_batch", "validate", "state_dict", "load_state_dict",
]  # fmt: skip


@cache
def plain_model(name):
    return AutoModelForCausalLM.from_pretrained(name)


@torch.no_grad()
def plain(name, episode, temperature=1.0):
    """By transformers alone: the distributions, log-probs and states of an episode's tokens."""
    prompt, ids = episode.task.prompt_ids, torch.tensor(episode.completion_ids)
    model = plain_model(name)
    hidden = model.model(torch.tensor([[*prompt, *ids]]))[0][0, len(prompt) - 1 : -1]
    whole = (model.lm_head(hidden) / temperature).log_softmax(-1)
    return whole, whole.gather(-1, ids[:, None])[:, 0], hidden


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def varied(completion_ids, **_):
    return [sum(ids) % 101 / 101 for ids in completion_ids]


class Options(etude.Section):
    penalty: float = 0.0
    idle: int = 0


class Everything(etude.Method):
    Settings = Options
    preset = {"penalty": 0.25}
    uses_rewards = uses_teacher = uses_reference = samples = compares_samples = True
    unit = "group"

    def unused(self):
        return {"everything.idle": "nothing reads it"}

    def check(self, model, rewards):
        assert ([*rewards], self.options.penalty) == (["varied"], 0.25)

    def check_task(self, task):
        assert isinstance(task, etude.Task)
        if task.prompt == "refuse me":
            raise etude.InputError("This row will not do.")

    def check_data(self, train):
        assert len(train) == 5

    def notes(self):
        return ["A note of my own."]

    def extra_memory(self, policy):
        return 4 * policy.parameters + 7_000_000_000

    def other_prompts(self, task):
        return {"the judge reads": etude.Task(f"Judge {task.prompt}")}

    def setup(self):
        self.other = self.run.load("teacher")
        self.gain = torch.nn.Parameter(torch.zeros(()))
        self.batches = 0

    def parameter_groups(self):
        return [{"params": [self.gain], "lr": 0.5}]

    def collect(self, tasks):
        groups = self.run.sample(tasks)
        episodes = [episode for group in groups for episode in group]
        for episode in episodes:
            episode.extras["first turn"] = [*episode.completion_ids]
            episode.append(TOOL, trainable=False)
        self.run.extend(episodes)
        self.run.score(groups)
        return groups

    def credit(self, groups):
        run, episodes = self.run, [episode for group in groups for episode in group]
        run.keep_old_logprobs(episodes)
        for episode in episodes:
            first = episode.extras["first turn"]
            assert episode.completion_ids[: len(first) + 3] == first + TOOL
            second = len(episode.completion_ids) - len(first) - 3
            turns = [(turn.by_policy, len(turn.tokens)) for turn in episode.turns]
            assert turns == [(True, len(first)), (False, 3), (True, second)]
            assert [episode.reward] == varied([episode.completion_ids])
            episode.penalize(self.options.penalty)
            episode.advantages = torch.full([len(episode.completion_ids)], episode.reward)
            episode.extras["stored"] = torch.zeros(len(episode.completion_ids))
        if not self.batches:  # the policy is still `base`
            self.compare_models(episodes)
        return groups

    def compare_models(self, episodes):
        run = self.run
        for name, model in (("base", run.policy), ("base", run.reference), ("teacher", self.other)):
            _, logprobs, hidden = zip(*(plain(name, e, 2.0) for e in episodes), strict=True)
            close(model.logprobs(episodes, 2.0), logprobs)
            close(model.hidden_states(episodes), hidden)
        close(run.teacher.logprobs(episodes), [plain("teacher", e)[1] for e in episodes])
        close(run.teacher.hidden_states(episodes), [plain("teacher", e)[2] for e in episodes])

    def has_signal(self, episode):
        return episode.task.position != 1

    def losses(self):
        def policy(batch):
            assert all(map(self.has_signal, batch.episodes))
            if not self.batches:
                self.compare_batch(batch)
            batch.store(lambda episode: episode.extras["stored"], batch.token_ids.float())
            batch.log("three", torch.full_like(batch.logprobs, 3))
            advantages = batch.gather(lambda episode: episode.advantages)
            return -(advantages * batch.logprobs * self.importance_weights(batch)).sum()

        def gain(batch):
            return 2 * (self.gain - 1) ** 2 + 0 * batch.hidden.sum()

        return [etude.Loss(policy, name="policy"), etude.Loss(gain, lambda _: 1 / 6, "gain")]

    def compare_batch(self, batch):
        def wanted(name, part):
            return torch.cat([plain(name, e)[part][e.trainable] for e in batch.episodes])

        assert isinstance(batch, etude.Batch)
        assert all(x.requires_grad for x in (batch.logprobs, batch.full_logprobs, batch.hidden))
        assert not batch.old_logprobs.requires_grad
        whole, ids = wanted("base", 0), batch.token_ids[:, None]
        close(batch.full_logprobs, wanted("base", 1))
        top_five = whole.gather(-1, ids)[:, 0] - whole.topk(5).values.logsumexp(-1)
        close([batch.logprobs, batch.old_logprobs], [top_five] * 2)
        close(batch.hidden, wanted("base", 2))
        close(self.importance_weights(batch), torch.ones(len(ids)))

        def entropy(logprobs):
            return -(logprobs.exp() * logprobs).sum(-1)

        close(batch.over_vocabulary(entropy), entropy(whole))
        sums = batch.sum_per_episode(batch.gather(lambda episode: episode.reward))
        close(sums, torch.tensor([e.reward * sum(e.trainable) for e in batch.episodes]))

    def before_update(self, groups):
        self.run.metrics.add("groups", len(groups))

    def after_update(self):
        return False  # so the second pass is skipped

    def after_batch(self, groups):
        for episode in groups[0]:
            trained = torch.tensor(episode.completion_ids) * torch.tensor(episode.trainable)
            assert episode.extras["stored"].tolist() == trained.tolist()
        self.batches += 1
        assert self.run.gather(self.batches) == [self.batches]
        self.run.metrics.add("gain", self.gain.item())
        if self.batches == 2:
            self.run.stop("enough")

    def validate(self, tasks, groups):
        self.run.metrics.add("tasks", len(tasks))
        self.run.measure("seven", lambda batch: 7 + 0 * batch.logprobs, groups)

    def state_dict(self):
        return {"batches": self.batches, "gain": self.gain.detach()}

    def load_state_dict(self, state):
        self.batches, self.gain.data = state["batches"], state["gain"]


SETTINGS = {
    "method": Everything,
    "model": "base",
    "out": "run",
    "device": "cpu",
    "precision": "fp32",
    "rewards": [varied],
    "teacher": {"model": "teacher"},
    "data": {"train": "rows.jsonl", "holdout": 2},
    "sample": {"prompts": 2, "group_size": 3, "max_new_tokens": 4, "top_k": 5},
    "optim": {"passes": 2},
}


def test_a_method_with_every_hook_trains_resumes_and_stops(monkeypatch, capsys):
    calls = Counter()

    def counted(hook, function):
        return lambda *given: (calls.update([hook]), function(*given))[1]

    for hook in HOOKS:
        monkeypatch.setattr(Everything, hook, counted(hook, getattr(Everything, hook)))
    etude.train(**SETTINGS, steps=1)
    _, first, second = etude.train(**SETTINGS, steps=5).metrics

    assert calls.keys() >= {*HOOKS} - {"other_prompts"}  # which only `etude check` needs
    assert calls["before_update"] == calls["after_update"] == calls["after_batch"] == 2
    printed = "".join(capsys.readouterr())
    assert "A note of my own." in printed
    assert "enough" in printed
    wanted = {"three": 3, "groups": 2, "kl_penalty": 0.25, "eval/tasks": 2, "eval/seven": 7}
    for row in (first, second):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted)
        assert row["reward"] == pytest.approx(row["score"] - 0.25)
        assert row["loss"] == pytest.approx(row["loss/policy"] + row["loss/gain"])
    assert (first["loss/gain"], first["gain"]) == pytest.approx((2, 0.5))  # Adam's step is its lr
    assert second["gain"] > 0.5
    saved = json.loads(Path("run/samples/train-000002.jsonl").read_text().splitlines()[0])
    assert saved["per_token"]["advantage"][0] == pytest.approx(saved["reward"], abs=1e-4)


def test_check_shows_what_a_method_says(command):
    words = (
        "check model=base out=run teacher.model=teacher rewards=own.py:varied "
        "data.train=rows.jsonl data.holdout=2 sample.group_size=3"
    )
    report = command(words, f"method={__file__}:Everything").stdout
    assert "the judge reads" in report
    assert "Judge 0+0?" in report or "Judge 1+1?" in report
    assert "A note of my own." in report
    assert " 7." in report.partition("Memory")[2]  # GB


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"everything": {"idle": 1}}, "nothing reads it"),
        ({"everything": {"unknown": 1}}, "everything.unknown"),
        ({"data": {"train": [{"prompt": "refuse me"}]}}, "This row will not do"),
    ],
)
def test_a_method_can_refuse(change, message):
    with pytest.raises(etude.InputError, match=message):
        etude.train(**SETTINGS | change)


def test_a_subclass_adds_its_settings_to_its_parents_table_and_may_load_a_model():
    class Scaled(etude.GRPO):
        class Settings(etude.GRPO.Settings):
            scale: float = 1.0

        def setup(self):
            super().setup()
            self.other = self.run.load("teacher")

        def after_batch(self, groups):
            self.run.metrics.add("scale", self.options.scale)

    settings = {key: SETTINGS[key] for key in ("model", "out", "rewards", "sample")}
    settings |= {"data.train": "rows.jsonl", "grpo.scale": 3, "frozen.four_bit": False}
    assert etude.train(method=Scaled, steps=1, **settings).metrics[0]["scale"] == 3


def test_a_method_that_does_not_sample_trains_on_the_replies():
    class Imitate(etude.Method):
        Settings = Options
        samples = False
        unit = "episode"

        def collect(self, tasks):
            assert self.options.penalty == 2
            groups = [[etude.Episode(task)] for task in tasks]
            for [episode] in groups:
                episode.append(episode.task.reply_ids, trainable=True)
            return groups

        def losses(self):
            return [etude.Loss(lambda batch: -batch.sum_per_episode(batch.logprobs).sum())]

    shared = {"model": "base", "data.train": "rows.jsonl", "steps": 1, "precision": "fp32"}
    [ours] = etude.train(method=Imitate, out="ours", imitate={"penalty": 2}, **shared).metrics
    [theirs] = etude.train(method="sft", out="theirs", **shared).metrics
    assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]))
