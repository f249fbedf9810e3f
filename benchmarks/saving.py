"""Time how long a checkpoint holds training up, and how much it slows the steps beside it.

    python benchmarks/saving.py
    python benchmarks/saving.py checkpoint.background=false

It runs SFT on all the weights. The wait is the time from one row of metrics to the next, less the
step's own.
"""

import argparse
import json
import tempfile
import time
from statistics import median

import etude

from workloads import STUDENT

EVERY = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help="as KEY=JSON")
    parser.add_argument("--model", default=STUDENT)
    parser.add_argument("--saves", type=int, default=3)
    args = parser.parse_args()

    given = {key: json.loads(value) for key, value in (x.split("=") for x in args.settings)}
    rows, times = [{"prompt": f"{n} + 1?", "completion": f"{n + 1}"} for n in range(200)], []
    with tempfile.TemporaryDirectory(dir=".") as out:
        result = etude.train(
            method="sft",
            model=args.model,
            out=out,
            steps=EVERY * (args.saves + 1),
            callbacks=[lambda _: times.append(time.perf_counter())],
            **{"data.train": rows, "sample.prompts": 4, "checkpoint.every": EVERY} | given,
        )
    steps = [row["step_time"] for row in result.metrics]
    saved = range(EVERY, len(steps), EVERY)
    waits = ", ".join(f"{times[n] - times[n - 1] - steps[n]:.2f}" for n in saved)
    print(f"waits for a save: {waits} s")
    for after in range(EVERY):
        print(f"step {after + 1} after a save: {median(steps[n + after] for n in saved):.2f} s")


if __name__ == "__main__":
    main()
