"""The start-up check on two gloo ranks. This file is also the ranks' program."""

import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

import etude
from etude.engine.attention.paged import DecodeStep
from etude.engine.attention.tree_layout import TreeLayout
from etude.engine.load import selfcheck
from etude.engine.mesh import Mesh

import launching
import tiny
import vllm_stand_in

SHORT = {"sample.group_size": 2, "sample.max_new_tokens": 3}
VLLM = {"sample.engine": "vllm", **SHORT}
NEVER_WHOLE = {
    "sft": ("sft", {"data.holdout": 2, "optim.activation_checkpointing": True}),
    "sft, lora": ("sft", {"lora.rank": 2}),
    "a reference": ("dpo", {"data.train": tiny.PAIRS}),
    "vllm and a critic": ("ppo", {**VLLM, "ppo.critic": "copy"}),
}
VALIDATED = {"data.holdout": 2, "rewards": [tiny.varied], "eval.max_new_tokens": 3}


def deep():
    return tiny.model(num_hidden_layers=6)


def most_held(method, out, changes):
    """The most matrices of MLPs that were whole at once, as a share of one model's."""
    seen, most = set(), 0

    def count(layer, _inputs):
        nonlocal most
        in_server = threading.current_thread() is not threading.main_thread()
        if getattr(layer, "out_features", 0) == 48 and layer.in_features == 32 and not in_server:
            seen.add(layer.weight)
            most = max(most, sum(weight.untyped_storage().size() > 0 for weight in seen))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        etude.train(**tiny.settings(method, out, model=deep(), steps=1, **changes))
    return most / 12


def crash(_):
    raise RuntimeError("no kernel image")


def crashes_in_backward(output):
    if output.requires_grad:
        output.register_hook(crash)
    return output


# The layout that is at fault, how, on which ranks, and the path that training then takes.
FAULTS = {
    "a crash": (TreeLayout, crash, [0, 1], "padded"),
    "a crash, with no reset in torch": (TreeLayout, crash, [0, 1], "padded"),
    "a crash in sampling": (DecodeStep, crash, [1], "sdpa"),
    "wrong log-probs": (TreeLayout, lambda x: 1.1 * x, [1], "padded"),
    "a wrong gradient": (TreeLayout, lambda x: 2 * x - x.detach(), [0], "padded"),
    "a crash in backward": (TreeLayout, crashes_in_backward, [0, 1], "padded"),
    "wrong samples": (DecodeStep, lambda x: 1.1 * x, [1], "sdpa"),
}


def first_step(out):
    loop = tiny.loop("grpo", out, **SHORT, **{"optim.activation_checkpointing": True})
    policy, graded = loop.run.policy, []
    norm = policy.module.model.layers[0].input_layernorm
    norm.register_forward_hook(lambda *_: graded.append(torch.is_grad_enabled()))
    row = loop.step()
    assert sum(graded) == 2  # the check has left activation checkpointing on
    return policy.path.attention, row


def run_rank(rank, size, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    results = {"validated": most_held("sft", folder / "validated", VALIDATED)}
    with vllm_stand_in.server(deep()) as engine:
        server = {"vllm.url": Mesh.world().gather(engine.url)[0]}
        for case, (method, changes) in NEVER_WHOLE.items():
            given = changes | (server if "vllm" in case else {})
            results[case] = most_held(method, folder / case, given)
    for fault, (layout, spoil, faulty, _) in FAULTS.items():
        with pytest.MonkeyPatch.context() as patch:
            if rank in faulty:
                patch.setattr(layout, "attend", lambda *a, f=layout.attend, g=spoil: g(f(*a)))
            if "no reset" in fault:
                patch.delattr(FSDPModule, "reset_iter_state", raising=False)
            results[fault] = first_step(folder / fault)
    torch.save(results, folder / f"{rank}.pt")
    check_a_crash_on_one_rank_ends_both(rank, folder)


def check_a_crash_on_one_rank_ends_both(rank, folder):
    """The other is left in a collective, which fails when this process ends."""
    selfcheck._SECONDS_TO_FAIL = 1
    if rank:
        TreeLayout.attend = lambda *_: crash(None)
    with pytest.raises(RuntimeError, match="no kernel image" if rank else "peer"):
        tiny.loop("sft", folder / "alone")


pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharded check")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    launching.start(__file__, 2, folder := tmp_path_factory.mktemp("ranks"))
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", NEVER_WHOLE)
def test_without_the_built_in_sampler_no_rank_holds_the_whole_model(case, results):
    assert all(0 < of_rank[case] <= 1 / 3 for of_rank in results)


def test_a_validation_that_samples_gathers_it(results):
    assert all(of_rank["validated"] >= 1 for of_rank in results)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_in_shards_and_the_step_is_right(fault, results, tmp_path):
    _, expected = first_step(tmp_path)
    for of_rank in results:
        path, row = of_rank[fault]
        assert path == FAULTS[fault][-1]
        assert row["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
        assert row["sampling/sampling_logp_difference/mean"] < 1e-4


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_rank(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
