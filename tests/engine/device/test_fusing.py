import shutil
from dataclasses import replace

import pytest
import torch

import etude
from etude.engine.device import fusing
from etude.engine.update.gradients import Loss, Objective, accumulate
from etude.episode import flatten
from etude.metrics import Metrics

import oracle
import tiny

pytestmark = pytest.mark.xdist_group("compiling")


def assert_as_a_plain_forward(plain):
    policy = tiny.policy(plain, replace(tiny.CPU, compiles=True), token_budget=20)
    assert policy.path.fused
    objective, groups = Objective([Loss(lambda batch: batch.logprobs.sum())]), tiny.groups()
    torch.cat([oracle.logprobs(plain, e) for e in flatten(groups)]).mean().backward()
    accumulate(policy, objective, groups, Metrics())
    assert oracle.gradient_error(oracle.gradients(policy.module), oracle.gradients(plain)) < 1e-4
    return lambda groups: accumulate(policy, objective, groups, Metrics())


def uneven(kind):
    """Norms start out all alike, which would hide a wrong offset."""
    plain = tiny.model(kind)
    for name, parameter in plain.named_parameters():
        parameter.data += 0.2 * torch.randn_like(parameter) * ("norm" in name)
    return plain


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_gradients_are_plain_ones_and_new_shapes_compile_nothing():
    update = assert_as_a_plain_forward(uneven("llama"))
    with torch._dynamo.config.patch(error_on_recompile=True):
        update(tiny.groups(prompts=(33, 40), lengths=(5, 17), seed=1))


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text", "qwen3_5_text", "falcon_h1", "gpt2"])
def test_each_familys_regions_compute_what_its_own_code_does(kind, monkeypatch):
    called = set()

    def uncompiled(function):
        name = getattr(function, "__name__", "apply_rotary_pos_emb")  # which `kernels` may wrap
        return lambda *given, **named: called.add(name) or function(*given, **named)

    monkeypatch.setattr(fusing, "compiled", uncompiled)
    assert_as_a_plain_forward(uneven(kind))
    regions = {"_norm", "_gated", "apply_rotary_pos_emb"} - (
        {"_gated"} if kind == "falcon_h1" else {0}
    )
    assert called == {"_normalize", "draw"} | (set() if kind == "gpt2" else regions)


@pytest.mark.slow
def test_without_a_compiler_the_run_goes_on_and_says_so(tmp_path, monkeypatch, caplog):
    torch._dynamo.reset()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "empty"))
    missing = {"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}
    with torch._inductor.config.patch(missing):
        found = etude.train(**tiny.settings("sft", tmp_path / "asked", compile=True))
    assert "runs on a slower path (prefix tree): prefix tree, compiled failed" in caplog.text
    expected = etude.train(**tiny.settings("sft", tmp_path / "plain"))
    assert found.metrics[-1]["loss"] == expected.metrics[-1]["loss"]
