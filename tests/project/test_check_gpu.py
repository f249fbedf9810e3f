"""The script for a GPU, tried out on the CPU."""

import subprocess
import sys

from miniature import ROOT


def test_check_gpu_prints_its_table():
    only = ["lfm2", "ppo, bf16", "kto, fp32", "plain transformers", "a profile"]
    program = [sys.executable, ROOT / "scripts/check-gpu", "--cpu", *only]
    result = subprocess.run(program, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout.count("| ok |")) == (0, 6), result.stdout
