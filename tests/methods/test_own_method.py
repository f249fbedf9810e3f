"""A method from outside the package, using the parts of the interface that built-in ones skip."""

import tomllib

import pytest
import torch

import etude

import oracle
import tiny


class Options(etude.Section):
    stop_after: int = 100


class Pairs(etude.Method):
    """Prefers each group's better sample, and fits a probe and a running mean of its own."""

    Settings = Options
    uses_rewards = uses_reference = True
    unit = "group"

    def setup(self):
        self.probe, self.batches = torch.nn.Linear(32, 1), 0

    def parameter_groups(self):
        return [{"params": self.probe.parameters(), "lr": 0.05}]

    def credit(self, groups):
        pairs = [sorted(group, key=lambda e: e.reward)[:: len(group) - 1] for group in groups]
        for pair in pairs:
            for episode, logprobs in zip(pair, self.run.reference.logprobs(pair, 1.0), strict=True):
                episode.reference_logprobs = logprobs
        return pairs

    def losses(self):
        def preference(batch):
            reference = batch.gather(lambda episode: episode.reference_logprobs)
            worse, better = batch.sum_per_episode(batch.logprobs - reference).view(-1, 2).T
            return -torch.nn.functional.logsigmoid(0.1 * (better - worse)).sum()

        def fit(batch):
            return (self.probe(batch.hidden.detach())[:, 0] - 3).square().sum()

        return [etude.Loss(preference, lambda _: 0.5, "preference"), etude.Loss(fit, name="probe")]

    def after_batch(self, groups):
        self.batches += 1
        if self.batches == self.options.stop_after:
            self.run.stop("enough")

    def state_dict(self):
        return {"probe": self.probe.state_dict(), "batches": self.batches}

    def load_state_dict(self, state):
        self.probe.load_state_dict(state["probe"])
        self.batches = state["batches"]


def train(out, **changes):
    changes = {"rewards": tiny.varied, "optim.token_budget": 1, **changes}
    return etude.train(**tiny.settings(Pairs, out, **changes))


def test_it_trains_resumes_with_its_own_state_and_ends_the_run(tmp_path):
    whole = train(tmp_path / "whole", steps=9, pairs={"stop_after": 4})
    train(tmp_path / "parts", steps=2, pairs={"stop_after": 4})
    parts = train(tmp_path / "parts", steps=9, pairs={"stop_after": 4})

    first, *_, last = whole.metrics
    assert last["step"] == 4
    assert first["loss/preference"] == pytest.approx(0.693147, abs=1e-5)  # log 2, per pair
    assert first["loss"] == pytest.approx(first["loss/preference"] + first["loss/probe"])
    assert last["loss/probe"] < 0.9 * first["loss/probe"]
    assert [row["loss"] for row in parts.metrics] == [row["loss"] for row in whole.metrics]


def test_summing_over_an_episode_is_refused_when_tokens_may_be_split(tmp_path, monkeypatch):
    monkeypatch.setattr(Pairs, "unit", "token")
    with pytest.raises(RuntimeError, match="needs unit"):
        train(tmp_path)


def test_its_settings_are_checked(tmp_path):
    with pytest.raises(etude.InputError, match=r"Did you mean 'pairs\.stop_after'"):
        train(tmp_path, pairs={"stop_afer": 1})


def test_a_section_has_defaults_and_refuses_unknown_keys():
    class Options(etude.Section):
        one: int = 1
        two: int = 2

    options = Options(one="5").with_defaults(one=0, two=0)
    assert (options.one, options.two, options.unused()) == (5, 0, {})
    with pytest.raises(ValueError, match="three"):
        Options(three=3)


class Scaled(etude.GRPO):
    class ExtraSettings(etude.Section):
        scale: float = 1.0

    def __init__(self, options, settings):
        super().__init__(options, settings)
        self.scale = self.extra_options.scale

    def credit(self, groups):
        for episode in (e for group in super().credit(groups) for e in group):
            episode.advantages = self.scale * episode.advantages
            episode.logged["scale"] = self.scale
        return groups


def test_a_subclass_has_a_table_of_its_own_beside_its_parents(tmp_path):
    shared = {"steps": 1, "rewards": [tiny.varied], "grpo.normalize_std": False}
    [plain] = etude.train(**tiny.settings("grpo", tmp_path / "plain", **shared)).metrics
    settings = tiny.settings(Scaled, out := tmp_path / "scaled", **shared)
    [scaled] = etude.train(**settings, scaled={"scale": 3}).metrics
    assert scaled["grad_norm"] == pytest.approx(3 * plain["grad_norm"])
    stored = tomllib.loads((out / "config.toml").read_text())
    assert (stored["scaled"], stored["grpo"]["normalize_std"]) == ({"scale": 3}, False)
    assert '"scale": 3' in (out / "samples/train-000001.jsonl").read_text()
    with pytest.raises(etude.InputError, match=r"scaled\.scale was 3\.0, now 2\.0"):
        etude.train(**settings | {"steps": 2}, scaled={"scale": 2})
    with pytest.raises(etude.InputError, match=r"Did you mean 'scaled\.scale'"):
        etude.train(**settings, scaled={"scael": 2})


@pytest.mark.parametrize(
    ("name", "members", "message"),
    [
        ("Mine", {"Settings": Options}, "call it ExtraSettings"),
        ("Sample", {"ExtraSettings": Options}, r"\[sample\] is taken"),
        ("GRPO", {"ExtraSettings": Options}, r"\[grpo\] is taken"),
    ],
)
def test_a_table_that_cannot_work_is_refused(name, members, message, tmp_path):
    with pytest.raises(etude.InputError, match=message):
        tiny.plan(type(name, (etude.GRPO,), members), tmp_path, rewards=[tiny.varied])


def test_it_can_name_its_table(tmp_path):
    kind = type("Mine", (Pairs,), {"name": "couples"})
    plan = tiny.plan(kind, tmp_path, rewards=[tiny.varied], couples={"stop_after": 2})
    assert plan.method.options.stop_after == 2


def test_the_policy_scores_its_samples_after_other_prompts(tmp_path):
    run, plain = tiny.loop("grpo", tmp_path).run, tiny.model()
    [episodes], prompt = run.sample(run.take(1)), (0, 9, 8)
    found = run.policy.logprobs(episodes, 1.0, prompts=[prompt] * len(episodes))
    run.keep_old_logprobs(episodes)
    for episode, logprobs in zip(episodes, found, strict=True):
        ids = episode.completion_ids
        wanted = oracle.after(plain, prompt, ids).log_softmax(-1)[range(len(ids)), ids]
        torch.testing.assert_close(logprobs, wanted, atol=1e-4, rtol=0)
        sampled = torch.tensor(episode.sampled.logprobs)
        torch.testing.assert_close(episode.old_logprobs, sampled, atol=1e-4, rtol=0)
        torch.testing.assert_close(episode.old_full_logprobs, sampled, atol=1e-4, rtol=0)


def losing(total):
    return {"losses": lambda self: [etude.Loss(total)]}


@pytest.mark.parametrize(
    ("members", "message"),
    [({}, "must define losses"), (losing(None) | {"unit": "sequence"}, "not 'sequence'")],
)
def test_an_incomplete_method_is_refused_before_any_model_loads(members, message, tmp_path):
    with pytest.raises(etude.InputError, match=message):
        tiny.plan(type("Mine", (etude.Method,), members), tmp_path)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (losing(lambda b: b.old_logprobs.sum()), "no gradient"),
        (losing(lambda b: b.old_logprobs.sum()) | {"unit": "episode"}, "no gradient"),
        (losing(lambda b: -b.logprobs), r"End it with \.sum"),
        (losing(lambda b: b.gather(lambda e: e.advantages).sum()), "read None"),
        ({"losses": lambda self: etude.Loss(lambda b: b.logprobs.sum())}, "return a list"),
        ({"losses": lambda self: self.run.reference}, "uses_reference = True"),
    ],
)
def test_a_mistake_in_a_loss_is_named(members, message, tmp_path):
    kind = type("Mine", (etude.Method,), members)
    with pytest.raises(etude.TrainingError, match=message):
        tiny.loop(kind, tmp_path, **{"sample.max_new_tokens": 2}).step()
