"""A machine with a GPU gets a torch that can use it, or is told. The GPU's tools are stand-ins."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import etude

import tiny

ROOT = Path(__file__).parents[2]


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    program(tmp_path / "bin/nvidia-smi", "echo 'NVIDIA A100, 535.54'")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


def test_setup_installs_the_build_that_fits_the_driver(tmp_path, gpu):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").touch()
    program(tmp_path / "bin/uname", "echo Linux")
    program(tmp_path / ".venv/bin/pip", "exit 1")
    program(tmp_path / ".venv/bin/uv", 'echo "$@" >> calls')
    program(tmp_path / ".venv/bin/python", 'echo "$@" >> calls; [ "$1" = -m ]')
    done = subprocess.run([tmp_path / "scripts/setup"], capture_output=True, text=True, check=True)
    calls = (tmp_path / "calls").read_text()
    assert "--torch-backend auto torch" in calls.partition("--editable")[0]
    assert "cannot use the GPU" in done.stderr


def test_a_run_never_falls_to_the_cpu_in_silence(tmp_path, gpu, caplog, monkeypatch):
    def train(out, device):
        return etude.train(**tiny.settings("sft", tmp_path / out, steps=1, device=device))

    train("meant", "cpu")
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        train("hidden", "auto")
    assert "A100" not in caplog.text
    kept = (train("fallen", "auto").out / "warnings.jsonl").read_text()
    for text in (caplog.text, kept):
        assert "cannot use this machine's NVIDIA A100 (driver 535.54)" in text
    with pytest.raises(etude.InputError, match="--torch-backend auto"):
        train("refused", "cuda")


def test_the_slurm_example_asks_for_cores_and_memory_and_the_manual_names_gloo():
    asked = re.findall(r"^#SBATCH --([\w-]+)", (ROOT / "examples/slurm.sh").read_text(), re.M)
    assert {"cpus-per-task", "mem"} <= {*asked}
    assert "GLOO_SOCKET_IFNAME" in (ROOT / "docs/scaling.md").read_text("utf-8")
