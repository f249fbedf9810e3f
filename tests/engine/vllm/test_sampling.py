"""What is asked of vLLM, and what episodes make of its replies, in process and from a server."""

import sys
from concurrent.futures import wait
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from etude.engine.decode.params import SamplingParams
from etude.engine.device.rounding import cast
from etude.engine.vllm import local, start
from etude.engine.vllm.backend import VllmJob
from etude.episode import Episode, flatten
from etude.errors import EndpointError, ScoringError
from etude.runs.display import Display
from etude.trainer.build import build_trainer

import oracle
import tiny
import vllm_stand_in
from acting import Countdown
from vllm_stand_in import plain

both = pytest.mark.parametrize("where", ["process", "server"])
SMALL = {"sample.prompts": 2, "sample.group_size": 2, "sample.max_new_tokens": 4, "steps": 9}


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Gives a loop on the stand-in, and the stand-in's engine."""

    def begin(where, fault=lambda load: None, wakes_with_initial=False, **changes):
        changes = {"model": tiny.model(), "sample.engine": "vllm", **SMALL, **changes}
        if where == "server":
            engine = stack.enter_context(vllm_stand_in.server(changes["model"], fault))
            changes |= {"vllm.url": engine.url, "vllm.retries": 0}
        else:
            made = vllm_stand_in.install(put, fault, wakes_with_initial)
        plan = tiny.plan("grpo", tmp_path, **changes)
        stack.enter_context(plan.vllm)
        loop = build_trainer(plan, Display())
        plan.folder.begin(plan.resolved.tables(), 0)
        if where == "process":
            engine = made[0].engine
            engine.llm = made[0]
        return loop, engine

    def put(name, module):
        monkeypatch.setitem(sys.modules, name, module)

    with ExitStack() as stack:
        yield begin


def assert_on_policy(run, temperature=1.0):
    """Samples the same prompts each time, which a stale prefix cache would spoil."""
    run.stream.position = 0
    episodes = flatten(run.sample(run.take(2)))
    for episode in episodes:
        with torch.no_grad():
            expected = oracle.logprobs(plain(run.policy), episode, temperature).tolist()
        assert episode.sampled.logprobs == pytest.approx(expected, abs=1e-4)
        assert {*episode.sampled.versions} == {run.policy.version}
    return episodes


@both
@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2}, {"lora.rank": 2, "vllm.merge_lora": True}])
def test_samples_follow_each_update_and_a_lora_base_never_changes(where, lora, started):
    loop, engine = started(where, **lora, **{"sample.temperature": 0.7, "optim.lr": 1e-2})
    frozen = [p for p in loop.run.policy.module.parameters() if not p.requires_grad]
    before = [p.clone() for p in frozen]
    for _ in range(2):
        assert loop.step()["sampling/staleness"] == 0
        assert_on_policy(loop.run, 0.7)
    assert len(engine.loads) == 3  # one a version, however often it is sampled
    assert engine.loads.count("adapter") == (2 if len(lora) == 1 else 0)
    assert all(map(torch.equal, frozen, before))


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2}], ids=str)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_16_bits_vllm_holds_the_very_weights_of_the_saved_model(
    precision, lora, started, tmp_path
):
    base = tiny.model().bfloat16().float()
    loop, engine = started("process", model=base, precision=precision, **lora, **{"optim.lr": 1e-5})
    loop.step()
    loop.run.sample(loop.run.take(1))
    loop.saver.model()
    saved = load_file(tmp_path / "model/model.safetensors")
    held = {name: engine.module.get_parameter(name).float() for name in saved}
    torch.testing.assert_close(held, saved, rtol=0, atol=0)
    assert not all(weight.equal(base.get_parameter(name)) for name, weight in saved.items())


@both
def test_a_tied_head_follows_its_embedding(where, started, monkeypatch):
    monkeypatch.setattr("etude.engine.load.writing._FILE_BYTES", 20_000)
    loop, engine = started(where)
    loop.step()
    assert_on_policy(loop.run)
    assert torch.equal(engine.module.lm_head.weight, loop.run.policy.module.lm_head.weight)
    assert ("lm_head.weight" in engine.loads[-1]) == (where == "process")  # which is on a CPU


def test_experts_are_sent_as_a_checkpoint_has_them(started, tmp_path_factory):
    module, folder = tiny.model("qwen2_moe"), tmp_path_factory.mktemp("moe")
    module.save_pretrained(folder)
    # The stand-in cannot load experts under those names, so only what it was sent is looked at.
    _, engine = started("process", model=module, **{"vllm.tolerance": 100})
    assert engine.loads == [sorted(load_file(folder / "model.safetensors"))]


@both
@pytest.mark.parametrize(
    ("fault", "lora", "words"),
    [
        ("nothing", 0, "still holds those of update 1"),
        ("nothing", 2, "still holds those of update 1"),
        ("initial", 0, "still holds the initial ones"),
        ("partial", 0, "differ from the trainer's"),
        ("cache", 0, "prefix cache"),
    ],
)
def test_a_failed_sync_is_caught_however_small_the_update(where, fault, lora, words, started):
    if (where, fault) == ("process", "initial"):  # which are random there, and so far off
        words = "differ from the trainer's"
    changes = {"optim.lr": 2e-6, "lora.rank": lora}
    loop, _ = started(where, lambda load: fault if load == 2 else None, **changes)
    before = oracle.logprobs(plain(loop.run.policy), episode := tiny.groups()[0][0])
    loop.step()
    assert loop.step()["sampling/sync_difference"] < 1e-5
    moved = (oracle.logprobs(plain(loop.run.policy), episode) - before).abs().mean()
    assert 0 < moved < 0.005  # well within the tolerance
    with pytest.raises(ScoringError, match=words):
        loop.step()


def test_in_bf16_rounding_is_no_failed_sync_but_lost_updates_add_up_to_one(started):
    changes = {"model": tiny.model().bfloat16(), "precision": "bf16", "vllm.tolerance": 9}
    loop, _ = started("process", lambda load: "nothing" if load else None, **changes)
    policy, sync = loop.run.policy, loop.run.runner.sampler._sync
    norms = [weight for weight in policy.module.parameters() if weight.ndim == 1]

    def update(size):
        for weight in norms:
            weight.data += size
        policy.version += 1
        sync.send()

    update(1e-6)  # which the cast does not show, so there is nothing to lose
    assert all((cast(weight, torch.bfloat16) == 1).all() for weight in norms)
    with pytest.raises(ScoringError, match="still holds the initial ones"):
        [update(0.005) for _ in range(40)]


@pytest.mark.parametrize("sound", [True, False])
def test_it_sleeps_between_samplings_and_is_checked_on_waking(sound, started, monkeypatch):
    for module in (local, start):
        monkeypatch.setattr(module, "SLEEPS_ON", ("cpu",))
    loop, engine = started("process", wakes_with_initial=not sound)
    assert engine.llm.asleep
    if sound:
        loop.step()
        assert_on_policy(loop.run)
        assert_on_policy(loop.run)
        assert (engine.llm.asleep, engine.llm.naps, len(engine.loads)) == (True, 4, 2)
    else:
        with pytest.raises(ScoringError, match="failed to sync"):
            loop.step()


@both
def test_draws_are_keyed_and_the_padding_is_never_drawn(where, started):
    module = tiny.model(vocab_size=tiny.VOCABULARY + 900)
    loop, engine = started(where, model=module)
    run, tasks = loop.run, loop.run.take(2)
    episodes = flatten(run.sample(tasks))
    run.step += 1  # within a step, the same tasks would be drawn afresh
    alone = flatten(run.sample(tasks[1:]))
    assert [e.completion_ids for e in alone] == [e.completion_ids for e in episodes[2:]]
    for sampling in (SamplingParams(1, stream=1), SamplingParams(1, seed=1)):
        run.sample(tasks, 2, sampling)
    assert len({given["seed"] for given in engine.generated}) == 12
    run.sample(tasks[1:])
    assert len({given["seed"] for given in engine.generated}) == 14
    for episode in episodes:
        whole = oracle.logits(module, episode)[:, : tiny.VOCABULARY].log_softmax(-1)
        expected = whole[range(len(whole)), episode.completion_ids].tolist()
        assert episode.sampled.logprobs == pytest.approx(expected, abs=1e-4)
        assert episode.sampled.entropy == pytest.approx(-sum(expected), abs=1e-3)


@both
@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.5), (20, 0.7)])
def test_kept_ids_and_entropy_are_the_built_in_sampler_s(where, top_k, top_p, started):
    from etude.engine.decode.draw import _truncate

    loop, _ = started(where, **{"sample.top_k": top_k, "sample.top_p": top_p})
    for episode in flatten(loop.run.sample(loop.run.take(1))):
        whole = oracle.logits(tiny.model(), episode).detach().log_softmax(-1)
        logprobs, ids = _truncate(whole, SamplingParams(4, 1.0, top_p, top_k))
        assert [{*kept} for kept in episode.sampled.kept_ids.values()] == [
            {*row} - {-1} for row in ids.tolist()
        ]
        entropy = -(logprobs.exp() * logprobs).nansum()
        assert episode.sampled.entropy == pytest.approx(float(entropy), abs=1e-3)
    assert loop.step()["sampling/sampling_logp_difference/mean"] < 1e-5


def test_end_tokens_the_context_and_going_on_after_a_tool(started):
    def greedy(loop, ids=()):
        episode = Episode(loop.run.peek(1)[0])
        episode.append(ids, trainable=False)
        loop.run.extend([episode], SamplingParams(6, temperature=0))
        return episode

    free = greedy(started("server")[0])
    assert free.truncated
    assert free.completion_ids == oracle.logits(tiny.model(), free).argmax(-1).tolist()

    module = tiny.model(max_position_embeddings=len(free.task.prompt_ids) + 12)
    module.generation_config.eos_token_id = [tiny.END, free.completion_ids[1]]
    loop, engine = started("server", model=module)
    ended = greedy(loop)
    assert (ended.completion_ids, ended.truncated) == (free.completion_ids[:2], False)

    after = greedy(loop, [tiny.END] * 10)
    assert (after.trainable, after.truncated) == ([False] * 10 + [True] * 2, True)
    assert after.completion_ids[10:] == oracle.logits(module, after).argmax(-1)[10:].tolist()
    assert greedy(loop, [9] * 12).truncated
    assert len(engine.generated) == 2


def test_ranks_that_share_an_engine_ask_for_all_and_keep_their_own(started, monkeypatch):
    loop, engine = started("process")
    backend = loop.run.runner.sampler._backend
    shares = [
        [VllmJob((9, 10), 3, 10 * rank + n, SamplingParams(3)) for n in range(2)]
        for rank in range(4)
    ]
    expected = [future.result() for future in backend.start(shares[3])]
    engine.generated.clear()
    with monkeypatch.context() as patch:
        patch.setattr(backend, "_tensor_parallel", 2)
        patch.setattr(backend, "_mesh", mesh := SimpleNamespace(rank=3, gather=lambda _: shares))
        assert [future.result() for future in backend.start(shares[3])] == expected
        # With no turn left of its own, it runs the engine for as long as another rank has one.
        rounds = iter([[*shares[:3], ()], [shares[0], (), (), ()], [()] * 4])
        mesh.gather = lambda _: next(rounds)
        with backend.serving():
            pass
        assert next(rounds, None) is None
    assert [given["seed"] for given in engine.generated] == [20, 21, 30, 31, 20, 21]


def test_greedy_validation_logs_no_entropy(started):
    changes = {"data.eval": tiny.ROWS[:2], "eval.temperature": 0}
    row = started("server", **changes)[0].validate()
    assert "eval/reward" in row
    assert "eval/entropy" not in row


def test_a_sample_ends_so_long_after_its_thinking(started):
    loop, engine = started("server", **{"sample.after_thinking": 1})
    tokens = [9, tiny.SPECIAL.index("</think>"), 10, 11]
    engine.complete = lambda *_: (tokens, [{token: -1.0} for token in tokens], None)
    [[episode]] = loop.run.sample(loop.run.take(1), 1)
    assert (episode.completion_ids, episode.truncated) == (tokens[:3], False)

    tokens = [9, 10]
    with pytest.raises(ScoringError, match="cut a sample off after 2 of 4"):
        loop.run.sample(loop.run.take(1), 1)


def test_a_server_that_has_restarted_is_noticed(started):
    loop, engine = started("server")
    engine.tag = "default"
    with pytest.raises(EndpointError, match="has restarted, or another run"):
        loop.step()


def test_closing_does_not_wait_for_a_batch_ahead(started):
    loop, engine = started("server", **{"vllm.ahead": True})
    sampler = loop.run.runner.sampler
    with engine.lock:  # so the server answers nothing
        sampler.prefetch(lambda: [Episode(task) for task in loop.run.peek(2)], SamplingParams(4))
        sampler._backend.close()
        futures = [future for future, _ in sampler._prefetched.values()]
        wait(futures, 60)
        assert [bool(f.cancelled() or f.exception(timeout=0)) for f in futures] == [True, True]


@pytest.mark.parametrize(
    ("bound", "ages", "loads"), [(1, [0, 1, 1, 1, 1], 4), (2, [0, 1, 2, 1, 2], 2)]
)
def test_samples_made_ahead_are_as_stale_as_is_logged(bound, ages, loads, started):
    loop, engine = started("server", **{"vllm.ahead": True, "vllm.staleness": bound, "steps": 5})
    run, weights, collect, seen = loop.run, [], loop.method.collect, []
    loop.method.collect = lambda tasks: seen.append(collect(tasks)) or seen[-1]
    for step, age in enumerate(ages):
        weights.append(plain(run.policy))
        row = loop.step()
        assert row["sampling/staleness"] == age
        assert (row["sampling/sampling_logp_difference/mean"] > 1e-3) == bool(age)
        assert sorted(group[0].task.position for group in seen[-1]) == [2 * step, 2 * step + 1]
        for episode in flatten(seen[-1]):
            assert {*episode.sampled.versions} == {step - age}
            expected = oracle.logprobs(weights[step - age], episode).tolist()
            assert episode.sampled.logprobs == pytest.approx(expected, abs=1e-4)
    assert (len(engine.generated), len(engine.loads)) == (5 * 4, loads)  # none twice or in vain


def test_validation_is_never_stale_and_spoils_nothing_made_ahead(started):
    loop, engine = started("server", **{"vllm.ahead": True})
    run = loop.run
    loop.step()
    for episode in flatten(run.sample(run.peek(2), 2, SamplingParams(4, stream=1))):
        expected = oracle.logprobs(plain(run.policy), episode).tolist()
        assert episode.sampled.logprobs == pytest.approx(expected, abs=1e-4)
    assert loop.step()["sampling/staleness"] == 1
    assert len(engine.loads) == 2


def test_dynamic_sampling_keeps_within_the_bound(started):
    def sometimes(completion_ids, **_):
        return [ids[0] % 2 for ids in completion_ids]

    changes = {"vllm.ahead": True, "grpo.resample": 9, "rewards": [sometimes], "steps": 4}
    loop, engine = started("server", **changes)
    collect, ages = loop.method.collect, []

    def watched(tasks):
        groups = collect(tasks)
        ages.extend(loop.run.policy.version - e.sampled.versions[0] for e in flatten(groups))
        return groups

    loop.method.collect = watched
    assert sum(loop.step()["groups/resampled"] for _ in range(4))
    assert {*ages} == {0, 1}
    assert len(engine.generated) == len(ages) == 2 * loop.run.stream.position


@both
def test_a_game_is_played_turn_by_turn_on_the_present_weights(where, started):
    loop, _ = started(where, **{"env.gym": Countdown})
    try:
        for _ in range(2):
            weights, episodes = plain(loop.run.policy), []
            loop.method.after_batch = lambda groups, kept=episodes: kept.extend(flatten(groups))
            row = loop.step()
            assert (len(episodes), row["env/turns"]) == (4, 3)
            for episode in episodes:
                mask = torch.tensor(episode.trainable)
                with torch.no_grad():
                    expected = oracle.logprobs(weights, episode)[mask]
                found = torch.tensor(episode.sampled.logprobs)[mask]
                torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
            assert row["grad_norm"] > 0
    finally:
        loop.run.runner.rollout.close()
