"""Run one workload in etude. `compare.py` starts this in a process of its own."""

import argparse
import json
import tempfile
from pathlib import Path

import etude

from turns import use_own_clock
from workloads import LEARNING_RATE, STUDENT, TEACHER, WORKLOADS, report, rows, varied_reward


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("--options", type=json.loads, default={}, help="more settings, as JSON")
    args = parser.parse_args()
    use_own_clock()

    work = WORKLOADS[args.workload]
    sampling = {"sample.group_size": work.group_size, "sample.max_new_tokens": work.max_new_tokens}
    own = {
        "sft": {},
        "grpo": {**sampling, "rewards": [varied_reward]},
        "opd": {**sampling, "teacher.model": TEACHER},
    }[work.method]
    with tempfile.TemporaryDirectory() as out:
        result = etude.train(
            method=work.method,
            model=STUDENT,
            out=out,
            steps=args.steps,
            device="cpu",
            precision="fp32",
            data={"train": rows(work, args.gsm8k, args.steps), "shuffle": False},
            sample={"prompts": work.prompts},
            optim={"lr": LEARNING_RATE},
            **own | args.options,
        )
    report(
        [
            {
                "seconds": row["step_time"],
                "tokens": row["completions/mean_length"] * work.prompts * work.group_size,
                "phases": {k[5:]: v for k, v in row.items() if k.startswith("time/")},
            }
            for row in result.metrics
        ]
    )


if __name__ == "__main__":
    main()
