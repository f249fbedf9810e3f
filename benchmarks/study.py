"""SFT on a teacher's samples, OPD and GRPO: held-out accuracy against samples and compute.

    python benchmarks/study.py runs/study

The task is to sort six digits. One model is fine-tuned on it briefly, to be the start of every
run, and at length, to be the teacher. Each method tries three learning rates on a tuning split,
and runs its best with three other seeds on the test split. The same command resumes, so
use a new folder after changing a constant.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import etude

MODEL, PARAMETERS = "HuggingFaceTB/SmolLM2-135M", 135e6
DIGITS = 6
PROMPT_TOKENS, LIMIT = DIGITS + 1, DIGITS + 2
SPLITS = {"tune": 256, "test": 256, "teacher": 3200, "train": 1024}
START_STEPS, TEACHER_STEPS, STEPS, SAMPLES, GROUP = 24, 100, 24, 32, 8
RATES = {"sft": [3e-5, 1e-4, 3e-4], "opd": [3e-5, 1e-4, 3e-4], "grpo": [1e-5, 3e-5, 1e-4]}
LABELS = {"sft": "SFT on teacher samples", "opd": "OPD", "grpo": "GRPO"}
SEEDS = (1, 2, 3)


def write_data(folder):
    """No held-out row has the digits of another row, so its answer is never seen in training."""
    dice, rows = random.Random(0), {}
    while len(rows) < SPLITS["tune"] + SPLITS["test"]:
        digits = dice.choices("0123456789", k=DIGITS)
        rows["".join(sorted(digits))] = "".join(digits)
    held = dice.sample([*rows.values()], len(rows))
    seen = {}
    while len(seen) < SPLITS["teacher"] + SPLITS["train"]:
        digits = dice.choices("0123456789", k=DIGITS)
        if "".join(sorted(digits)) not in rows:
            seen["".join(digits)] = None
    questions = iter([*held, *seen])
    for split, count in SPLITS.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for _ in range(count):
                answer = "".join(sorted(question := next(questions)))
                row = {"prompt": f"{question}>", "answer": answer}
                row |= {"completion": answer} if split == "teacher" else {}
                print(json.dumps(row), file=file)


def correct(completions, answer, **_):
    return [float(given == right) for given, right in zip(completions, answer, strict=True)]


def train(folder, name, keep=False, **settings):
    """Returns the metrics. Only what others start from keeps its weights."""
    out, done = folder / name, folder / f"{name}.json"
    if not done.exists():
        shared = {"data.chat": False, "rewards": [correct], "eval.max_new_tokens": LIMIT}
        shared |= {"checkpoint.best": "none", "optim.decay": "linear", "sample.prompts": SAMPLES}
        done.write_text(json.dumps(etude.train(out=out, **shared | settings).metrics))
        for part in ("checkpoints",) if keep else ("checkpoints", "model"):
            shutil.rmtree(out / part)
    return json.loads(done.read_text())


def prepare(folder):
    """Returns the start's and the teacher's test accuracy."""
    write_data(folder)
    data = {"train": folder / "teacher.jsonl", "eval": folder / "test.jsonl"}
    for name, steps, lr in (("start", START_STEPS, 3e-4), ("teacher", TEACHER_STEPS, 3e-4)):
        given = {"method": "sft", "model": MODEL, "data": data, "steps": steps, "optim.lr": lr}
        yield train(folder, name, keep=True, **given, eval={"every": 0})[-1]["eval/reward"]
    words = [f"model={folder / 'teacher'}", f"data.train={folder / 'train.jsonl'}"]
    words += [
        f"out={folder / 'replies.jsonl'}",
        "data.chat=false",
        f"sample.max_new_tokens={LIMIT}",
    ]
    subprocess.run([sys.executable, "-m", "etude", "sample", *words], check=True)


def run(folder, method, lr, seed):
    """Seed 0 is for tuning."""
    sampled = {"data.train": folder / "train.jsonl", "sample.max_new_tokens": LIMIT}
    given = {
        "sft": {"data.train": folder / "replies.jsonl"},
        "opd": {**sampled, "teacher.model": folder / "teacher", "sample.group_size": 1},
        "grpo": {**sampled, "sample.prompts": SAMPLES // GROUP, "sample.group_size": GROUP},
    }[method]
    given |= {"method": method, "model": folder / "start", "steps": STEPS, "optim.lr": lr}
    given |= {"data.eval": folder / ("test.jsonl" if seed else "tune.jsonl"), "seed": seed}
    return train(folder, f"{method}-{lr:g}-{seed}", **given, eval={"every": 8 if seed else 0})


def flop(method, row):
    """A step's, at 2 a parameter and token for a forward, and 4 for a backward.

    SFT pays for the teacher's sampling, and OPD for its own and for the teacher's forward. GRPO
    computes a group's prompt once, and does not train on a group with no signal.
    """
    prompts = SAMPLES // GROUP if method == "grpo" else SAMPLES
    tokens = prompts * PROMPT_TOKENS + SAMPLES * row["completions/mean_length"]
    trained = 1 - row["frac_reward_zero_std"] if method == "grpo" else 1
    return PARAMETERS * tokens * (2 + 2 * (method == "opd") + 6 * trained)


def curve(method, rows):
    """Samples, TFLOP and accuracy in percent, at each validation."""
    spent = np.cumsum([flop(method, row) if row["step"] else 0 for row in rows]) / 1e12
    return [
        (row["step"] * SAMPLES, total, 100 * row["eval/reward"])
        for row, total in zip(rows, spent, strict=True)
        if "eval/reward" in row
    ]


def plot(curves, teacher, file):
    plt.style.use("tableau-colorblind10")
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True)
    for column, (panel, label) in enumerate(zip(panels, ("samples", "TFLOP"), strict=True)):
        panel.axhline(100 * teacher, color="gray", linestyle=":", label="teacher")
        for colour, (method, seeds) in zip(("C1", "C0", "C3"), curves.items(), strict=True):
            x, y = seeds[..., column].mean(0), seeds[..., 2]
            panel.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.2, linewidth=0)
            panel.plot(x, y.mean(0), "o-", color=colour, markersize=3, label=LABELS[method])
        panel.set(xlabel=label, ylim=(0, 102))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="held-out accuracy, %")
    panels[1].legend(frameon=False, loc="lower right")
    figure.tight_layout()
    figure.savefig(file, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    (folder := parser.parse_args().folder).mkdir(parents=True, exist_ok=True)
    start, teacher = prepare(folder)
    lines, curves = [], {}
    for method, rates in RATES.items():
        tuned = {lr: run(folder, method, lr, 0)[-1]["eval/reward"] for lr in rates}
        best = max(tuned, key=tuned.get)
        curves[method] = np.array([curve(method, run(folder, method, best, s)) for s in SEEDS])
        tried = ", ".join(f"{lr:g}: {score:.0%}" for lr, score in tuned.items())
        ends = ", ".join(f"{score:.0f}%" for score in curves[method][:, -1, 2])
        lines += [
            f"| {LABELS[method]} | {tried} | {ends} | {curves[method][:, -1, 1].mean():.0f} |"
        ]
    plot(curves, teacher, folder / "study.png")
    print(f"The start scores {start:.0%}, and the teacher {teacher:.0%}.")
    print(
        "| method | tuning: rate and accuracy | test accuracy, by seed | TFLOP |\n|---|---|---|---|"
    )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
