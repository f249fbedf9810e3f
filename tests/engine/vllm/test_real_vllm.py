"""Against vLLM itself, where it is installed. Each test takes a minute or so on a CPU."""

import importlib.util
import os
import socket
import subprocess
import sys
import time

import httpx2
import pytest
import torch

from etude.engine.decode.params import SamplingParams
from etude.episode import flatten
from etude.errors import ScoringError
from etude.runs.display import Display
from etude.trainer.build import build_trainer

import oracle
import serving
import tiny
from vllm_stand_in import plain

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM: pip install '.[vllm]'", allow_module_level=True)

pytestmark = pytest.mark.slow

OPTIONS = {"kv_cache_memory_bytes": 50_000_000, "max_model_len": 256, "max_num_seqs": 16}
LOCAL = {"memory": 0.1, "options": OPTIONS | {"enforce_eager": True}}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module", autouse=True)
def _on_this_machine_only():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_NO_USAGE_STATS", "1")
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


def model(kind="qwen3"):
    """With a tied, padded head, and attention heads of a size that vLLM has kernels for."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "vocab_size": 320}
    return tiny.model(kind, tie_word_embeddings=True, initializer_range=0.1, **sizes)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = OPTIONS | {
        "model": tiny.save(folder / "model", model()),
        "host": "127.0.0.1",
        "port": port,
        "dtype": "float32",
        "gpu_memory_utilization": 0.1,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "max_logprobs": 512,
    }
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server"]
    command += [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    command += ["--enforce-eager", "--enable-lora"]
    if DEVICE == "cpu":
        command += ['--hf-overrides={"tie_word_embeddings": false}']
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            while True:
                assert process.poll() is None
                try:
                    httpx2.get(f"http://127.0.0.1:{port}/health")
                    break
                except httpx2.TransportError:
                    time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def exercise(out, vllm, **changes):
    changes = {"model": model(), "steps": 9, "sample.engine": "vllm", "vllm": vllm} | changes
    plan = tiny.plan("grpo", out, device=DEVICE, **changes)
    with plan.vllm:
        loop = build_trainer(plan, Display())
        plan.folder.begin(plan.resolved.tables(), 0)
        if "url" not in vllm:  # on a CPU its scheduler sleeps, though its memory does not
            loop.run.runner.sampler._backend._sleeps = True
        run, rows = loop.run, [loop.step() for _ in range(3)]
        gaps = [row["sampling/sampling_logp_difference/mean"] for row in rows]
        print("differences:", gaps, [row.get("sampling/sync_difference") for row in rows])
        if vllm.get("ahead"):
            assert [row["sampling/staleness"] for row in rows] == [0, 1, 1]
            assert gaps[0] < 1e-3 < gaps[1]
            return
        if changes.get("precision") == "bf16":
            assert max(gaps) < 0.05
            return
        assert max(gaps) < 1e-3

        tasks = run.take(2)
        for episode in flatten(run.sample(tasks, 1, SamplingParams(8, temperature=0, stream=1))):
            logits = oracle.logits(plain(run.policy), episode)[:, : tiny.VOCABULARY]
            assert episode.completion_ids == logits.argmax(-1).tolist()
        first, again = ([e.completion_ids for e in flatten(run.sample(tasks))] for _ in "12")
        assert first == again
        assert len({*map(tuple, first)}) == len(first)

        # An update far too small for the tolerance, which never reaches vLLM.
        with torch.no_grad():
            for weight in (p for p in run.policy.module.parameters() if p.requires_grad):
                weight += 1e-5 * torch.randn_like(weight)
        run.policy.version += 1
        with run.runner.sampler._backend.awake(), pytest.raises(ScoringError, match="still holds"):
            run.runner.sampler._sync.check()
        run.sample(tasks)


CASES = {
    "whole": ({}, {"sample.temperature": 0.7}),
    "adapter": ({}, {"lora.rank": 4, "sample.top_k": 20}),
    "merged": ({"merge_lora": True}, {"lora.rank": 4, "sample.top_p": 0.8}),
    "ahead": ({"ahead": True}, {}),
    "bf16": ({}, {"precision": "bf16", "optim.lr": 1e-4, "model": model("llama")}),
    "rounded": ({}, {"precision": "bf16", "optim.lr": 1e-7, "model": model().bfloat16()}),
}


@pytest.mark.parametrize("case", ["whole", "adapter", "merged", "ahead"])
def test_a_server(case, url, tmp_path):
    vllm, changes = CASES[case]
    exercise(tmp_path, {"url": url, **vllm}, **changes)


@pytest.mark.parametrize("case", ["whole", "adapter", "bf16", "rounded"])
def test_in_process(case, tmp_path):
    exercise(tmp_path, LOCAL, **CASES[case][1])


def test_a_sync_that_never_reaches_the_server_stops_two_ranks_and_the_run_resumes(url, command):
    pauses = []

    def lossy(path, body, _headers):
        pauses.extend([path] * path.startswith("/pause"))
        if path == "/collective_rpc" and len(pauses) == 3:
            return {"results": [None]}
        reply = httpx2.request("GET" if body is None else "POST", url + path, json=body, timeout=99)
        return reply.status_code, reply.content

    with serving.serve(lossy) as between:
        done, rows = command(model(), 2, DEVICE, url=between)
    assert (done.returncode, len(rows)) == (1, 2), done.stderr
    assert "update 2 failed to sync: vLLM still holds those of update 1" in done.stderr
    done, rows = command(model(), 1, DEVICE, url=url)
    assert (done.returncode, len(rows)) == (0, 4), done.stderr
    assert_agree(rows)


@pytest.mark.parametrize("tensor_parallel", [1, 2])
def test_in_two_processes(tensor_parallel, command):
    done, rows = command(model(), 2, DEVICE, tensor_parallel=tensor_parallel, **LOCAL)
    assert (done.returncode, len(rows)) == (0, 4), done.stderr
    assert_agree(rows)


def assert_agree(rows):
    gaps = [row["sampling/sampling_logp_difference/mean"] for row in rows]
    print("differences:", gaps)
    assert max(gaps) < 1e-3
