"""The script for a GPU, tried out on the CPU."""

import runpy
import subprocess
import sys

import pytest
import torch

from etude.engine.device import flash
from etude.engine.load import selfcheck
from etude.engine.model.forward import ComputePath

from miniature import ROOT

pytestmark = pytest.mark.slow


def test_check_gpu_prints_its_table():
    only = ["lfm2", "ppo, bf16", "kto, fp32", "plain transformers", "a profile"]
    program = [sys.executable, ROOT / "scripts/check-gpu", "--cpu", *only]
    result = subprocess.run(program, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout.count("| ok |")) == (0, 6), result.stdout


@pytest.fixture
def check_gpu(monkeypatch, capsys):
    """Runs the script in this process. Gives its status and its table's rows."""

    def run(*only):
        monkeypatch.setattr(sys, "argv", ["check-gpu", "--cpu", *only])
        monkeypatch.setattr(sys, "path", [*sys.path])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(ROOT / "scripts/check-gpu"), run_name="__main__")
        return ended.value.code, capsys.readouterr().out.splitlines()[3:]

    return run


@pytest.mark.parametrize("dropped", ["FlashAttention", "CUDA graph"])
def test_a_fast_path_that_was_dropped_fails_the_check(dropped, check_gpu, monkeypatch):
    """Either is tried here, and fails for want of a GPU."""
    if dropped == "FlashAttention":
        monkeypatch.setattr(flash, "available", lambda _: True)
    else:
        paths = [ComputePath("sdpa", graph=True), ComputePath("sdpa")]
        monkeypatch.setattr(selfcheck, "_unfused", lambda *_: iter(paths))
    status, rows = check_gpu("qwen3, fp32", "grpo, fp32")
    assert status == 1
    assert ["| FAILED |" in row and dropped in row for row in rows] == [True, True]


def test_two_ranks_are_checked_in_bf16_too(check_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    status, [row] = check_gpu("NCCL, bf16")
    assert status == 0, row
