"""Every method on two gloo ranks, beside one. This file is also the ranks' program."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import etude
from etude.config.catalog import METHODS
from etude.engine.attention.tree_layout import TreeLayout
from etude.engine.device import hardware
from etude.engine.mesh import Mesh
from etude.engine.parallel import sharding
from etude.metrics import Metrics

import families
import launching
import matrix
import oracle
import seeing
import tiny


def first_prompt_only(completion_ids, answer, **_):
    """So that one rank has no trainable episode, and none with a hint."""
    scores = zip(tiny.commented(completion_ids), tiny.varied(completion_ids), answer, strict=True)
    return [told | {"score": 2 * x} if a == "1" else 0 for told, x, a in scores]


def fails_on_one_prompt(completion_ids, answer, **_):
    """Which is all that one rank has."""
    scores = zip(tiny.varied(completion_ids), answer, strict=True)
    return [float("nan") if a == "1" else x for x, a in scores]


LONELY = {"rewards": {"function": first_prompt_only, "name": "varied"}, "data.shuffle": False}
IN_ORDER = {"data.shuffle": False, "data.holdout": None}
ONE_LONG = [{"prompt": "a" * 40, "completion": "b"}, *tiny.ROWS]  # on one rank, in the first step
PICTURED = {"model": "qwen3_vl", "tokenizer": None, "data.train": seeing.rows(), "data.holdout": 1}
CASES = {name: (name, {}) for name in METHODS} | {
    "sft, experts": ("sft", {"model": "qwen2_moe", "optim.activation_checkpointing": True}),
    "sft, gemma": ("sft", {"model": "gemma2"}),
    "sft, one long row": ("sft", {"model": "long rope", "data.train": ONE_LONG, **IN_ORDER}),
    "opd, one prompt": (
        "opd",
        {"sample.prompts": 1, "opd": {"divergence": "sampled", "discount": 1}},
    ),
    "grpo, hybrid": ("grpo", {"model": "qwen3_5", "grpo.kl_coef": 0.1}),
    "grpo, balanced": ("grpo", {"model": "qwen2_moe", "moe": {"balance": 0.1, "replay": True}}),
    "grpo, images": ("grpo", {**PICTURED, "grpo.kl_coef": 0.1}),
    "grpo, trained tower": ("grpo", {**PICTURED, "optim.train_vision": True}),
    "grpo, one signal": ("grpo", {**LONELY, "rewards": [LONELY["rewards"]]}),
    "grpo, one bad row": (
        "grpo",
        {**LONELY, "rewards": [fails_on_one_prompt], "sample.prompts": 2, "data.holdout": None},
    ),
    "grpo, lora": ("grpo", {"lora.rank": 2, "grpo.kl_coef": 0.1, "sample.top_p": 0.9}),
    "grpo, replicated": ("grpo", {"parallel.shard_size": 1, "grpo.kl_coef": 0.1}),
    "grpo, minibatches": (
        "grpo",
        {"optim.minibatches": 3, "grpo": {"kl_coef": 1, "reference_refresh": 1}},
    ),
    "sdpo, one active": ("sdpo", {**LONELY, "rewards": [LONELY["rewards"]]}),
    "sdpo, trust region": ("sdpo", {"sdpo": {"teacher": "trust_region", "grpo_weight": 0.5}}),
    "sdpo, lora": ("sdpo", {"lora.rank": 2}),
    "ppo, critic model": ("ppo", {"model": "qwen3", "ppo.critic": "copy", "sample.prompts": 1}),
    "dpo, one pair": ("dpo", {**LONELY, "rewards": [LONELY["rewards"]], "data.holdout": None}),
    "dpo, stored": ("dpo", {"data.train": tiny.PAIRS, "sample.prompts": 7}),
    "reward_model, one pair": ("reward_model", {"model": "qwen3", "sample.prompts": 1}),
    "opd, on replies": ("opd", {"opd.on_policy": 0.5}),
    "sft, muon": ("sft", {"optim.name": "muon", "optim.lr": 1e-5}),
    "grpo, ends": ("grpo", {"lora": {"rank": 2, "targets": ["embed_tokens", "lm_head"]}}),
}
NARROW = ["sft", "sft, experts", "sdpo", "grpo, lora"]
FAULTS = ["crashes", "is wrong"]
RESUMED = ["sft, experts", "grpo, lora", "sdpo", "ppo, critic model", "grpo, images", "sft, muon"]
# One for each thing that ranks must shard, share or agree on. The others need --matrix.
KINDS = [
    "sdpo", "kto", "sft, experts", "sft, one long row", "sft, muon", "opd, one prompt",
    "grpo, hybrid", "grpo, balanced", "grpo, trained tower", "grpo, one signal", "grpo, lora",
    "grpo, replicated", "ppo, critic model", "dpo, stored", "reward_model, one pair",
]  # fmt: skip
RESUMED_KINDS = ["sft, experts", "sft, muon", "grpo, lora", "ppo, critic model"]


def settings(case, folder, out, **more):
    """Models are folders, in bf16 as most are published, so that they load as real ones do."""
    method, changes = CASES[case]
    overrides = {"data.holdout": 3, "optim.token_budget": 20, "optim.lr": 1e-4, "optim.eps": 1e-4}
    overrides |= (
        {"eval.every": 1} if case in RESUMED else {}
    )  # as a shorter run validates at its end
    overrides |= changes | {"model": folder / changes.get("model", "llama")} | more
    return tiny.settings(method, folder / out / case, **overrides)


def first_gradients(case, folder, out, **more):
    """Before clipping, with the episodes that they came from."""
    keywords = settings(case, folder, out, **more)
    loop = tiny.loop(keywords.pop("method"), keywords.pop("out"), **keywords)
    run, method = loop.run, loop.method
    groups = method.collect(run.take(run.settings.sample.prompts))
    drawn = sorted(
        Mesh.world().concat([(g[0].task.position, [e.completion_ids for e in g]) for g in groups])
    )
    run.metrics = Metrics()
    gradients = oracle.method_gradients(loop, method.credit(groups))
    return drawn, {name: sharding.whole(gradient) for name, gradient in gradients.items()}


def held_bytes(folder, out):
    """Of the policy, its gradients, Adam's moments and the teacher, in the update."""
    keywords = settings("opd", folder, out)
    loop = tiny.loop(keywords.pop("method"), keywords.pop("out"), **keywords)
    loop.optimizer._drop_gradients = lambda: None
    loop.step()
    run = loop.run
    tensors = [*run.policy.module.parameters(), *next(iter(run.teacher)).model.module.parameters()]
    tensors += [p.grad for p in run.policy.module.parameters()]
    tensors += [
        m for moments in loop.optimizer.state_dict()["moments"].values() for m in moments.values()
    ]
    tensors += run.policy._gathered.parameters() if run.policy._gathered else []
    return sum((t.to_local() if sharding.is_shard(t) else t).nbytes for t in tensors)


def paths_when_one_rank_is_faulty(folder, fault):
    """The policy's and the sharded teacher's, and whether the ranks then train in step.

    Only a crash is on both ranks, as one that crashes alone ends the job.
    """
    attend = TreeLayout.attend

    def faulty(*arguments):
        if fault == "crashes":
            raise RuntimeError("no kernel image")
        return 1.1 * attend(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        if Mesh.world().rank == 1 or fault == "crashes":
            patch.setattr(TreeLayout, "attend", faulty)
        patch.setattr(hardware, "_has_fast_bf16", lambda *_, **__: Mesh.world().rank == 0)
        keywords = settings("opd", folder, fault, precision="auto")
        loop = tiny.loop(keywords.pop("method"), keywords.pop("out"), **keywords)
        models = loop.run.policy, next(iter(loop.run.teacher)).model
        return [(m.path.attention, m.hardware.precision) for m in models], loop.step()["grad_norm"]


def run_rank(rank, size, folder, compared=(), narrow=(), trained=(), resumed=()):
    dist.init_process_group("gloo", f"file://{folder}/store{size}", rank=rank, world_size=size)
    if size == 4:  # two copies of two shards
        for steps in (1, 2):
            parallel = {"shard_size": 2, "timeout": 777}
            etude.train(**settings("sdpo", folder, "hybrid", steps=steps, parallel=parallel))
        keywords = settings("sdpo", folder, "hybrid groups", parallel=parallel)
        loop = tiny.loop(keywords.pop("method"), keywords.pop("out"), **keywords)
        groups = next(loop.run.policy.module.parameters()).device_mesh.get_all_groups()
        groups.append(loop.run.mesh.part(2, 2).group)  # of the copies
        backends = [group._get_backend(torch.device("cpu")) for group in groups]
        assert [backend.options._timeout.seconds for backend in backends] == [777, 777]
        return
    results = {case: first_gradients(case, folder, "gradients") for case in compared}
    for case in narrow:
        results[case, "bf16"] = first_gradients(case, folder, "bf16", precision="bf16")
    results["bytes"] = held_bytes(folder, "bytes")
    results |= {fault: paths_when_one_rank_is_faulty(folder, fault) for fault in FAULTS}
    for case in trained:
        etude.train(**settings(case, folder, "two"))
    for case in resumed:
        for out, steps in [("parts", 1), ("parts", 2), ("two-one", 1), ("one-two", 2)]:
            etude.train(**settings(case, folder, out, steps=steps))
    torch.save(results, folder / f"{rank}.pt")


pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """Two ranks have run the cases that this session's tests will look at."""

    def cases(test):
        return [given["case"] for given in matrix.selected(request, test)]

    compared = cases(test_two_ranks_draw_the_same_samples_and_give_the_same_gradient_and_run)
    narrow = cases(test_two_ranks_gather_in_bf16_and_sum_gradients_in_fp32)
    resumed = cases(test_two_ranks_resume_bit_for_bit_and_under_another_world_size)
    exported = cases(test_a_sharded_checkpoint_exports_as_the_model)
    trained = sorted({*compared, *resumed, *exported, "sdpo"})  # four ranks are compared with sdpo
    folder = tmp_path_factory.mktemp("ranks")
    for kind in ("llama", "qwen3", "qwen2_moe", "gemma2"):
        tiny.save(folder / kind, tiny.model(kind).bfloat16())
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    rope |= {"rope_theta": 1e4, "original_max_position_embeddings": 48}
    tiny.save(folder / "long rope", tiny.model(rope_parameters=rope).bfloat16())
    tiny.save(folder / "qwen3_5", families.model("qwen3_5").bfloat16())  # with a vision tower
    seeing.published("qwen3_vl", folder / "qwen3_vl")
    for case in resumed:
        etude.train(**settings(case, folder, "one-two", steps=1))
    launching.start(__file__, 2, folder, *map(json.dumps, (compared, narrow, trained, resumed)))
    return folder


def weights(run):
    return load_file(run / "model" / "model.safetensors")


def rows(run):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [
        {k: v for k, v in json.loads(x).items() if "time" not in k and "peak" not in k}
        for x in lines
    ]


def assert_alike(found, expected):
    """But for rounding, which Adam magnifies: its steps here are about 1e-4."""
    if "muon" in found.name:  # which works in bf16, and magnifies a gradient's least directions
        start = load_file(found.parents[1] / "llama/model.safetensors")
        one, other = (
            torch.cat(
                [
                    (trained[name] - start[name].float()).flatten()
                    for name in start
                    if "proj" in name
                ]
            )
            for trained in map(weights, (found, expected))
        )
        assert (one - other).norm() < 0.2 * other.norm()
    else:
        torch.testing.assert_close(weights(found), weights(expected), atol=2e-6, rtol=0)
    near = partial(pytest.approx, rel=2e-3, abs=2e-5)
    assert rows(found) == [*map(near, rows(expected))]


@pytest.mark.parametrize("case", matrix.cases(CASES, slow=KINDS))
def test_two_ranks_draw_the_same_samples_and_give_the_same_gradient_and_run(case, folder):
    drawn, expected = first_gradients(case, folder, "gradients-one")
    for rank in range(2):
        found, gradients = torch.load(folder / f"{rank}.pt")[case]
        assert found == drawn
        assert oracle.gradient_error(gradients, expected) < (1e-4 if "hybrid" in case else 1e-5)
    one, two = etude.train(**settings(case, folder, "one")).out, folder / "two" / case
    assert_alike(two, one)
    for file in (one / "samples").iterdir():
        texts = [
            [
                json.loads(x)["completion"]
                for x in (run / "samples" / file.name).read_bytes().splitlines()
            ]
            for run in (one, two)
        ]
        assert texts[0] == texts[1]


@pytest.mark.parametrize("case", matrix.cases(NARROW, slow=["sft, experts", "grpo, lora"]))
def test_two_ranks_gather_in_bf16_and_sum_gradients_in_fp32(case, folder):
    drawn, expected = first_gradients(case, folder, "bf16-one", precision="bf16")
    found, gradients = torch.load(folder / "1.pt")[case, "bf16"]
    assert found == drawn
    assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}
    assert oracle.gradient_error(gradients, expected) < 0.03


@pytest.mark.parametrize("case", matrix.cases(RESUMED, slow=RESUMED_KINDS))
def test_two_ranks_resume_bit_for_bit_and_under_another_world_size(case, folder):
    whole, parts = folder / "two" / case, folder / "parts" / case
    torch.testing.assert_close(weights(parts), weights(whole), atol=0, rtol=0)
    assert rows(parts) == rows(whole)
    assert_alike(folder / "one-two" / case, whole)
    assert_alike(etude.train(**settings(case, folder, "two-one")).out, whole)


@pytest.mark.parametrize("case", matrix.cases(RESUMED, slow=RESUMED_KINDS))
def test_a_sharded_checkpoint_exports_as_the_model(case, folder):
    from etude.commands.export import export

    run, target = folder / "two" / case, folder / "exported" / case
    assert export(run, target).name == "step-000002"
    kind = AutoModelForImageTextToText if "images" in case else AutoModelForCausalLM
    found, expected = map(kind.from_pretrained, (target, run / "model"))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=1e-7, rtol=0)
    assert found.generation_config.eos_token_id == expected.generation_config.eos_token_id
    assert (target / "adapter").is_dir() == (run / "model/adapter").is_dir() == ("lora" in case)


@pytest.mark.parametrize("fault", FAULTS)
def test_ranks_agree_on_a_path_and_a_precision_that_all_can_take(fault, folder):
    expected = etude.train(**settings("opd", folder, f"{fault}-one", steps=1)).metrics[-1]
    for rank in range(2):
        paths, norm = torch.load(folder / f"{rank}.pt")[fault]
        assert paths == [("padded", "fp32")] * 2
        assert norm == pytest.approx(expected["grad_norm"], rel=1e-4)


def test_each_of_two_ranks_holds_half(folder):
    assert torch.load(folder / "1.pt")["bytes"] / held_bytes(folder, "bytes-one") < 0.51


def test_hybrid_sharding_trains_and_resumes(folder):
    launching.start(__file__, 4, folder)
    assert_alike(folder / "hybrid" / "sdpo", folder / "two" / "sdpo")


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_rank(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), *map(json.loads, sys.argv[4:]))
    dist.destroy_process_group()
