"""The servers of `vllm.gpus`, with a `vllm` on the PATH that only records how it was started."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

import etude
from etude.engine.vllm import spawn
from etude.errors import InputError

import tiny

PROGRAM = """
import json, os, subprocess, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

if "--fail" in sys.argv:
    sys.exit("ValueError: no room for the cache")
port = int(next(word for word in sys.argv if word.startswith("--port=")).partition("=")[2])
worker = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
seen = {"words": sys.argv[1:], "env": dict(os.environ), "pids": [os.getpid(), worker.pid]}
seen["files"] = os.listdir(sys.argv[2])
with open(f"{sys.argv[0]}-{port}.json", "w") as file:
    json.dump(seen, file)

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"{}")
    do_POST = do_GET

HTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    (path := tmp_path / "bin" / "vllm").parent.mkdir()
    path.write_text(f"#!{sys.executable}\n{PROGRAM}")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
    return path


def planned(out, **vllm):
    changes = {"sample.engine": "vllm", "vllm": vllm}
    with closing(tiny.plan("grpo", out, **changes)) as plan:
        return plan.vllm._plan


def record(program, url):
    return json.loads(Path(f"{program}-{url.rpartition(':')[2]}.json").read_text())


def assert_ended(pids, seconds=5):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + seconds
    while any(map(runs, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_servers_take_the_last_gpus_and_end_with_their_workers(program, tmp_path, monkeypatch):
    options = {"max_model_len": 512, "enforce_eager": True, "limit_mm_per_prompt": {"image": 2}}
    plan = planned(tmp_path / "run", gpus=4, tensor_parallel=2, options=options)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,3,1,0")
    monkeypatch.setenv("MASTER_PORT", "1")
    with ExitStack() as cleanup:
        urls = spawn.servers(plan, tmp_path / "config", tmp_path / "run", cleanup)
        records = [record(program, url) for url in urls]
    assert_ended([pid for seen in records for pid in seen["pids"]])
    assert [seen["env"]["CUDA_VISIBLE_DEVICES"] for seen in records] == ["5,3", "1,0"]
    words, env = records[0]["words"], records[0]["env"]
    assert {*words} >= {
        "--host=127.0.0.1",
        "--tensor-parallel-size=2",
        "--logprobs-mode=processed_logprobs",
        "--enable-scale-out",
        "--no-enable-lora",
        "--enforce-eager",
        '--limit-mm-per-prompt={"image": 2}',
    }
    assert (env["VLLM_SERVER_DEV_MODE"], env["VLLM_NO_USAGE_STATS"]) == ("1", "1")
    assert "MASTER_PORT" not in env
    assert "config.json" in records[0]["files"]


@pytest.mark.slow
def test_they_do_not_outlive_a_run_that_is_killed(program, tmp_path):
    config = {"sample.engine": "vllm", "vllm.gpus": 1}
    script = (
        "import contextlib, pathlib, sys, tiny; from etude.engine.vllm import spawn\n"
        f"out = pathlib.Path({str(tmp_path / 'run')!r})\n"
        f"plan, cleanup = tiny.plan('grpo', out, **{config}).vllm._plan, contextlib.ExitStack()\n"
        "print(*spawn.servers(plan, out / 'config', out, cleanup), flush=True); sys.stdin.read()"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=env, text=True, **pipes) as run:
        pids = record(program, run.stdout.readline().strip())["pids"]
        run.send_signal(signal.SIGKILL)
    assert_ended(pids, 30)


def test_one_that_does_not_start_is_explained(program, tmp_path):
    plan = planned(tmp_path / "run", gpus=1, options={"fail": True})
    with (
        pytest.raises(InputError, match=r"did not start. See .*\.log.\nValueError: no room"),
        ExitStack() as cleanup,
    ):
        spawn.servers(plan, tmp_path / "config", tmp_path / "run", cleanup)


def test_check_starts_none_and_counts_no_memory_for_them(program, tmp_path):
    changes = {"sample.engine": "vllm", "vllm.gpus": 2}
    assert "vLLM's cache" not in etude.check(**tiny.settings("grpo", tmp_path / "run", **changes))
    assert [*program.parent.iterdir()] == [program]


def test_what_cannot_work_is_refused(program, tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"vllm\.options\.host is set by etude"):
        planned(tmp_path / "run", gpus=1, options={"host": "localhost"})
    plan = replace(planned(tmp_path / "run", gpus=2), on_cpu=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(InputError, match="need 3 GPUs, and this machine has 2"):
        spawn.check_gpus(plan)
    two = replace(plan.hardware, mesh=replace(plan.hardware.mesh, shard=2))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    with pytest.raises(InputError, match="for a job on one machine"):
        spawn.check_gpus(replace(plan, hardware=two))
    monkeypatch.setattr(spawn.shutil, "which", lambda *_, **__: None)
    with pytest.raises(InputError, match="`vllm` is on the PATH"):
        planned(tmp_path / "run", gpus=1)
