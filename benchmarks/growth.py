"""What ten times the rows, the steps or the completion length costs, and whether memory is flat.

Each run is a process of its own. The model is small, so that etude's own costs show.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import etude

from shapes import make_tokenizer
from workloads import varied_reward

BASE = {"rows": 10_000, "steps": 50, "length": 16}
LONG = {"rows": 100, "steps": 3, "length": 200}
CASES = {
    "rows": (BASE | {"steps": 2}, BASE | {"steps": 2, "rows": 100_000}),
    "steps": (BASE, BASE | {"steps": 500}),
    "length": (LONG, LONG | {"length": 2000}),
}


def run(method, rows, steps, length):
    resident = []

    def watching(**inputs):
        resident.append(psutil.Process().memory_info().rss)
        return varied_reward(**inputs)

    def model(seed):
        config = AutoConfig.for_model(
            "qwen3", vocab_size=16384, hidden_size=128, intermediate_size=384, head_dim=32,
            num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, eos_token_id=0,
        )  # fmt: skip
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config)

    tokenizer, train = make_tokenizer(16384), etude.train  # which imports the rest
    extra = {"teacher": {"model": model(1), "tokenizer": tokenizer}} if method == "opd" else {}
    with tempfile.TemporaryDirectory() as folder:
        with (file := Path(folder) / "rows.jsonl").open("w") as stream:
            for n in range(rows):
                print(json.dumps({"prompt": f"What is {n} times {n + 1}?"}), file=stream)
        start = time.perf_counter()
        metrics = train(
            method=method, model=model(0), tokenizer=tokenizer, out=Path(folder) / "run",
            steps=steps, rewards=[watching], data={"train": file}, device="cpu", precision="fp32",
            sample={"prompts": 2, "group_size": 4, "max_new_tokens": length}, **extra,
        ).metrics  # fmt: skip
    return time.perf_counter() - start, metrics[-1]["peak_memory"], resident


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="opd")
    method = parser.parse_args().method
    context, resident = multiprocessing.get_context("spawn"), {}
    print("| ten times the | seconds | peak, MB |\n|---|---|---|")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name, (small, large) in CASES.items():
            (t0, m0, _), (t1, m1, resident[name]) = (
                pool.submit(run, method, **sizes).result() for sizes in (small, large)
            )
            sizes = f"{name}: {small[name]:,} → {large[name]:,}"
            times = f"{t0:.1f} → {t1:.1f} ({t1 / t0:.1f}×)"
            print(f"| {sizes} | {times} | {m0 / 1e6:,.0f} → {m1 / 1e6:,.0f} |", flush=True)
    marks = (f"{resident['steps'][step - 1] / 1e6:,.0f}" for step in range(100, 501, 100))
    print("Resident MB at every hundredth step:", ", ".join(marks))


if __name__ == "__main__":
    main()
