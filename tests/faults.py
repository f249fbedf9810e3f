"""Kill runs with SIGKILL at random moments, resume them, and compare with runs never stopped.

    python tests/faults.py --kills 50

Half of the kills wait for a checkpoint to be under way. Set PRECISION=bf16 to run in that on a
processor that would not choose it.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from itertools import count, cycle
from pathlib import Path

import torch

import etude
from etude.config.catalog import METHODS

import tiny

STEPS = 6


def train(method, out):
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    changes = {"steps": STEPS, "data.holdout": 2, "eval.every": 2, "checkpoint.every": 1}
    changes |= {"optim.passes": 2, "optim.decay": "cosine", "sample.prompts": 2}
    etude.train(
        **tiny.settings(method, out, precision=os.environ.get("PRECISION", "auto"), **changes)
    )


def start(method, out):
    """A real process, forked from one that has done the imports, which take far longer."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "etude.commands.train",
            "torch.distributed.checkpoint",
            "transformers.models.llama.modeling_llama",
        ]
    )
    process = context.Process(target=train, args=(method, out))
    process.start()
    return process


def outcome(out):
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    untimed = [
        {k: v for k, v in row.items() if "time" not in k and "peak" not in k} for row in rows
    ]
    samples = {file.name: file.read_bytes() for file in (out / "samples").iterdir()}
    folders = "model", f"checkpoints/step-{STEPS:06d}"  # in bf16, the first is rounded
    return [(out / name / "model.safetensors").read_bytes() for name in folders], untimed, samples


def saved_steps(out):
    return max((int(path.name[5:]) for path in out.glob("checkpoints/step-*")), default=0)


def kill(method, out, dice, in_a_save):
    """Returns when the kill landed, or None if the run finished first."""
    before, process = saved_steps(out), start(method, out)
    wanted = before + dice.randint(1, 2)

    def saving():
        return [*out.glob("checkpoints/.step-*.partial"), *out.glob(".model.partial")]

    def reached():
        if in_a_save:
            return (out / f"checkpoints/.step-{wanted:06d}.partial").exists()
        return (out / f"samples/train-{wanted:06d}.jsonl").exists() or saved_steps(out) >= wanted

    while process.is_alive() and not reached():
        time.sleep(0.002)
    time.sleep(dice.uniform(0, 0.03 if in_a_save else 0.4))
    saved = saved_steps(out)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"{method} failed to resume"
    assert saved_steps(out) >= saved >= before, f"{method} lost a checkpoint"
    return None if process.exitcode == 0 else "in a save" if saving() else "elsewhere"


def finish(method, out):
    (process := start(method, out)).join()
    assert process.exitcode == 0, f"{method} failed"
    return outcome(out)


def torment(methods, kills, folder, seed=0):
    """Returns where the kills landed. Raises AssertionError if anything was lost."""
    dice, landed, whole = random.Random(seed), Counter(), {}
    for number, method in zip(count(), cycle(methods)):
        if landed.total() >= kills:
            return landed
        out = folder / f"{number}-{method}"
        for _ in range(min(3, kills - landed.total())):
            if where := kill(method, out, dice, in_a_save=landed.total() % 2 == 0):
                landed[where] += 1
        if method not in whole:
            whole[method] = finish(method, folder / method)
        assert finish(method, out) == whole[method], f"{method} ended differently"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        where = torment([*METHODS], args.kills, Path(scratch), args.seed)
    print(f"Killed {dict(where)}. Every run ended with the same weights, metrics and samples.")
