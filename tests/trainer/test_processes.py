"""Stopping, dying and resuming, with real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from typer.testing import CliRunner

from etude.cli import app

import faults
import matrix
import tiny

REWARD = """
import os, pathlib, time

def varied(completion_ids, **_):
    if pathlib.Path("slow").exists():
        time.sleep(2)
    if pathlib.Path("stall").exists() and os.environ["RANK"] == "0":
        pathlib.Path("stalled").touch()
        time.sleep(600)
    if pathlib.Path("fail").exists():
        raise SystemError("the verifier is unwell")
    return [sum(ids) % 101 for ids in completion_ids]
"""
METHOD = """
import os, pathlib, time
from etude import GRPO

class Fragile(GRPO):
    def credit(self, groups):
        if pathlib.Path("crash").exists():
            if os.environ["RANK"] == "1":
                raise ZeroDivisionError("rank one is unwell")
            time.sleep(600)  # as in a collective that never returns
        return super().credit(groups)
"""
RUN = (
    "train method=method.py:Fragile model=model out=run data.train=rows.jsonl device=cpu "
    "rewards=reward.py:varied sample.prompts=2 sample.group_size=2 sample.max_new_tokens=4 "
    "precision=fp32 steps=100000"
)
ETUDE = [sys.executable, "-m", "etude", *RUN.split()]

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    tiny.save(tmp_path / "model", tiny.model())
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.ROWS)
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "method.py").write_text(METHOD)


def train_here(*words):
    """Without the seconds that a new process spends on imports."""
    assert CliRunner().invoke(app, [*RUN.split(), *words]).exit_code == 0


def steps(folder):
    with suppress(FileNotFoundError):
        return [
            json.loads(x)["step"]
            for x in (folder / "run/metrics.jsonl").read_text().split("\n")[:-1]
        ]
    return []


@contextmanager
def running(folder, *command):
    """Yields once the run has taken two more steps."""
    before = len(steps(folder))
    process = subprocess.Popen(command, stderr=(log := (folder / "log").open("w")))
    try:
        while len(steps(folder)) < before + 2:
            assert process.poll() is None, (folder / "log").read_text()
            time.sleep(0.1)
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        log.close()


def assert_saved_its_last_step(folder):
    done = steps(folder)
    assert done == [*range(1, len(done) + 1)]
    assert max(os.listdir(folder / "run/checkpoints")) == f"step-{done[-1]:06d}"
    assert "Traceback" not in (folder / "log").read_text()


@pytest.mark.parametrize(
    "name", ["SIGTERM", "SIGUSR1", matrix.further("SIGINT"), matrix.further("SIGHUP")]
)
def test_a_signal_saves_and_stops_every_rank(name, tmp_path):
    if name == "SIGHUP" and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        pytest.skip("under nohup, a run goes on ignoring SIGHUP")
    with running(tmp_path, *ETUDE, "--nproc", "2") as process:
        if name == "SIGUSR1":  # a scheduler may signal one rank alone, while another is stuck
            (tmp_path / "stall").touch()
            while not (tmp_path / "stalled").exists():
                time.sleep(0.1)
        target = psutil.Process(process.pid).children()[1] if name == "SIGUSR1" else process
        target.send_signal(getattr(signal, name))
        assert process.wait(120) == 75
    assert_saved_its_last_step(tmp_path)


def test_a_signal_before_the_first_step_is_resumable_too(tmp_path):
    (tmp_path / "reward.py").write_text("import signal; signal.raise_signal(signal.SIGUSR1)")
    assert subprocess.run(ETUDE, check=False).returncode == 75


def test_a_second_run_is_locked_out_until_the_first_is_dead(tmp_path):
    (tmp_path / "slow").touch()
    with running(tmp_path, *ETUDE, "checkpoint.every=1") as first:
        second = subprocess.run(ETUDE, capture_output=True, text=True, check=False)
        assert (second.returncode, first.poll()) == (2, None)
        assert "another process is training in run" in second.stderr
    first.wait()
    done = len(steps(tmp_path))
    train_here(f"steps={done + 1}")


def test_max_time_saves_and_exits_in_time(tmp_path):
    """The clock is the run's own: each look at it finds a hundred seconds more gone."""
    program = (
        "import itertools, time, etude.cli, etude.trainer.stopping as module, types\n"
        "ticks = itertools.count(time.time() + 100, 100)\n"
        "module.time = types.SimpleNamespace(time=ticks.__next__, perf_counter=time.perf_counter)\n"
        "etude.cli.app()"
    )
    command = [sys.executable, "-c", program, *RUN.split(), "max_time=6m41s"]
    with (tmp_path / "log").open("w") as log:
        assert subprocess.run(command, stderr=log, check=False).returncode == 75
    assert steps(tmp_path) == [1, 2, 3, 4]  # at 400 of 401 seconds, a fifth would not fit
    assert_saved_its_last_step(tmp_path)


def test_when_a_rank_is_killed_the_other_exits(tmp_path):
    with running(tmp_path, *ETUDE, "--nproc", "2") as process:
        psutil.Process(process.pid).children()[1].kill()
        assert process.wait(120) == 1
    assert "another process of this run has died" in (log := (tmp_path / "log").read_text())
    assert "Traceback" not in log


def test_when_a_rank_crashes_a_stuck_one_exits_with_its_error(tmp_path):
    with running(tmp_path, *ETUDE, "--nproc", "2") as process:
        (tmp_path / "crash").touch()
        assert process.wait(120) == 1
    assert "rank 1 failed: ZeroDivisionError: rank one is unwell" in (tmp_path / "log").read_text()


def test_a_reward_that_fails_saves_the_run_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    with running(tmp_path, *torchrun, *ETUDE[1:]) as process:
        (tmp_path / "fail").touch()
        assert process.wait(120)
    assert "the verifier is unwell" in (tmp_path / "log").read_text()
    assert os.listdir(tmp_path / "run/checkpoints") == [f"step-{steps(tmp_path)[-1]:06d}"]


def test_a_run_crosses_two_network_namespaces(tmp_path):
    hosts = [f"etude{os.getpid()}{side}" for side in "ab"]

    def ip(command):
        return subprocess.run(["ip", *command.split()], capture_output=True, check=False).returncode

    if not shutil.which("ip") or ip(f"netns add {hosts[0]}"):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip(f"netns add {hosts[1]}")
        assert not ip(f"-n {hosts[0]} link add wire type veth peer name wire netns {hosts[1]}")
        nodes = []
        for number, host in enumerate(hosts):
            for command in (
                f"addr add 192.0.2.{number + 1}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                assert not ip(f"-n {host} {command}")
            torchrun = (
                f"-m torch.distributed.run --nnodes 2 --node-rank {number} --master-addr 192.0.2.1"
            )
            command = [
                "ip",
                "netns",
                "exec",
                host,
                "env",
                "GLOO_SOCKET_IFNAME=wire",
                sys.executable,
            ]
            command += [*torchrun.split(), *ETUDE[1:], "steps=2"]
            nodes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        logs = [node.communicate(timeout=300)[1] for node in nodes]
        assert [node.returncode for node in nodes] == [0, 0], logs
    finally:
        for host in hosts:
            ip(f"netns del {host}")
    assert "2 × cpu" in logs[0]
    assert (tmp_path / "run/model/model.safetensors").is_file()


def test_killed_runs_resume_with_nothing_lost(tmp_path):
    assert faults.torment(["ppo", "sdpo"], 5, tmp_path).total() == 5


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    def train(*words, limit="unlimited"):
        command = ["bash", "-c", f'ulimit -f {limit}; exec "$@"', "-", *ETUDE, *words]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    train_here("steps=1")
    failed = train("steps=2", limit=128)  # room for the weights, but not for Adam's moments
    assert failed.returncode == 1
    assert "run/checkpoints/step-000002; earlier checkpoints are whole" in failed.stderr
    assert "Traceback" not in failed.stderr
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000001"]

    # And a checkpoint that is damaged later is named, and passed over.
    train_here("steps=2")
    weights = (tmp_path / "run/model/model.safetensors").read_bytes()
    file = next((tmp_path / "run/checkpoints/step-000002/state").iterdir())
    file.write_bytes(file.read_bytes()[:-9] + b"\x01" * 9)
    resumed = train("steps=2")
    assert f"step-000002 is damaged (state/{file.name} has changed" in resumed.stderr
    assert "Resuming from step 1." in resumed.stderr
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == weights
