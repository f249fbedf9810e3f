"""A fault in the fast path costs speed and a warning, never correctness."""

import pytest
import torch

from etude.engine.attention import kv_cache, paged, tree_layout
from etude.engine.decode import runner
from etude.engine.decode.sampler import BuiltinSampler
from etude.engine.device import decode_weights

import oracle
import tiny


def assert_right(policy, plain):
    episode = tiny.groups()[0][0]
    [found] = policy.logprobs([episode], 1.0)
    torch.testing.assert_close(found, oracle.logprobs(plain, episode), atol=1e-4, rtol=0)


def crash(output):
    raise RuntimeError("no kernel image")


FAULTS = {
    "log-probs are off": (tree_layout.TreeLayout, lambda output: output * 1.1),
    "gradient is off": (tree_layout.TreeLayout, lambda output: 2 * output - output.detach()),
    "sampled log-probs are off": (paged.DecodeStep, lambda output: output * 1.1),
    "its sampled log-probs are off": (kv_cache.ChunkedPrefill, lambda output: output.flip(-1)),
    "no kernel image": (paged.DecodeStep, crash),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_faulty_kernel_falls_back_to_the_padded_path(reason, monkeypatch, caplog):
    layout, spoil = FAULTS[reason]
    attend = layout.attend
    monkeypatch.setattr(layout, "attend", lambda *arguments: spoil(attend(*arguments)))
    plain = tiny.model()
    policy = tiny.policy(plain)
    assert policy.path.padded
    assert reason in caplog.text
    assert_right(policy, plain)


def test_a_sampler_that_is_certain_of_every_token_is_found_out(monkeypatch):
    draw = runner.draw
    monkeypatch.setattr(runner, "draw", lambda *given: draw(*given) * torch.tensor([1, 0, 0]))
    assert tiny.policy(tiny.model()).path.padded


def test_faulty_decode_weights_are_left_out(monkeypatch):
    monkeypatch.setattr(decode_weights, "_linear", lambda weight, *_: lambda x: 2 * x @ weight.T)
    path = tiny.policy(tiny.model()).path
    assert (path.attention, path.packed) == ("sdpa", False)


def test_a_model_that_the_tree_cannot_serve_says_why(caplog):
    tiny.policy(tiny.model("jamba"))
    assert "slower path (padded batches): it has recurrent layers of an unknown kind" in caplog.text


def test_a_window_that_the_model_ignores_is_not_applied():
    plain = tiny.model("llama", sliding_window=40)  # longer than the start-up check's batch
    assert tiny.policy(plain).path.padded


def test_an_unknown_change_after_the_head_is_honoured(caplog):
    plain = tiny.model()

    def bend(_module, _inputs, output):
        output.logits = output.logits + output.logits.sin()

    plain.register_forward_hook(bend)
    policy = tiny.policy(plain)
    assert "cannot be run in chunks" in caplog.text
    assert_right(policy, plain)


def test_the_check_leaves_no_trace(caplog):
    policy = tiny.policy(tiny.model())
    assert not caplog.records
    assert all(p.requires_grad and p.grad is None for p in policy.module.parameters())


@pytest.mark.parametrize(
    ("method", "changes", "decodes"),
    [
        ("sft", {"data.holdout": 2}, 0),
        ("sft", {"data.holdout": 2, "rewards": [tiny.varied]}, 1),
        ("ppo", {"ppo.critic": "copy"}, 1),
    ],
)
def test_decoding_is_checked_only_for_a_model_that_will_sample(
    method, changes, decodes, tmp_path, monkeypatch
):
    """Its copies of the weights, and its cache, are memory that the others never need."""
    sessions, session = [], BuiltinSampler.session
    monkeypatch.setattr(BuiltinSampler, "session", lambda *a: sessions.append(1) or session(*a))
    tiny.loop(method, tmp_path, **changes)
    assert len(sessions) == decodes
