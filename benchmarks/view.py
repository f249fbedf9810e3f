"""Time how long the report page takes to open a long run, served and as one file.

python benchmarks/view.py [--steps 10000]

The run is made up: 30 metrics a step, and 64 samples of 256 tokens with a teacher's view of each,
which is as many tokens as a step ever saves. A page is open once its curves and samples are drawn.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from etude.commands.view.command import view
from etude.config.tables.top import FORMAT
from etude.runs.folder import RunFolder, json_line

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browsing import chromium, served

METRICS = [
    "teacher_kl", "reward", "score", "kl_penalty", "kl", "entropy", "completions/mean_length",
    "time/sample", "time/score", "time/credit", "time/update", *(f"other/{n}" for n in range(19)),
]  # fmt: skip
VALIDATION = ["eval/reward", "eval/teacher_kl"]
EVERY = 50


def made_up_samples(dice):
    words = [" " + "".join(dice.choices("etaoinshrdlu", k=dice.randint(1, 6))) for _ in range(2000)]

    def numbers(count, sign=1):
        return [round(sign * dice.random() ** 4, 4) for _ in range(count)]

    for number in range(64):
        tokens = {
            "text": dice.choices(words, k=256),
            "logprob": numbers(256, -5),
            "teacher_logprob": numbers(256, -5),
            "teacher_kl": numbers(256, 3),
            "teacher_tokens": [dice.choices(words, k=3) for _ in range(256)],
            "teacher_probs": [numbers(3) for _ in range(256)],
        }
        yield {
            "step": 0, "group": number // 8, "sample": number % 8, "reward": dice.random(),
            "prompt": "".join(words[:60]), "completion": "".join(tokens["text"]),
            "per_token": tokens,
        }  # fmt: skip


def make_run(path, steps):
    dice, folder, rows = random.Random(0), RunFolder(path), []
    folder.begin({"format": FORMAT, "method": "opd", "steps": steps}, 0)
    for step in range(1, steps + 1):
        kinds = ["train"] if step % EVERY else ["train", "eval"]
        names = METRICS + VALIDATION * ("eval" in kinds)
        rows.append({"step": step} | {n: 1 - step / steps + 0.2 * dice.random() for n in names})
        for kind in kinds:  # empty for now, as most are thinned out
            folder.save_samples(kind, step, [])
    (path / "metrics.jsonl").write_text("".join(map(json_line, rows)), encoding="utf-8")
    samples = "".join(map(json_line, made_up_samples(dice)))
    for file in (files := [*(path / "samples").iterdir()]):
        file.write_text(samples, encoding="utf-8")
    print(f"{steps:,} steps; {len(files)} files of samples, {len(samples) / 1e6:.1f} MB each")


def seconds_to_open(browser, url):
    page = browser.new_page(viewport={"width": 1440, "height": 900})  # with nothing cached
    page.goto(url)
    page.locator("body[data-ready] .token").first.wait_for()
    milliseconds = int(page.locator("body").get_attribute("data-ready"))
    page.close()
    return milliseconds / 1000


def report(label, seconds):
    print(f"{label}: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run, file = Path(scratch, "run"), Path(scratch, "run.html")
        make_run(run, args.steps)
        started = time.perf_counter()
        view([run], file, 0, False)
        print(f"writing the file: {time.perf_counter() - started:.2f} s")
        with chromium() as browser:
            starts, opens = [], []
            for _ in range(args.repeats):
                started = time.perf_counter()
                with served(run) as url:
                    starts.append(time.perf_counter() - started)
                    opens.append(seconds_to_open(browser, url))
            report("reading the run and starting the server", starts)
            report("opening the served page", opens)
            report("opening the file", [seconds_to_open(browser, file.as_uri()) for _ in opens])


if __name__ == "__main__":
    main()
