"""Measure what a weight sync sends to a real vLLM server, and read the server's weights back.

    scripts/setup-vllm
    python benchmarks/syncing.py GSM8K.jsonl
    python benchmarks/syncing.py GSM8K.jsonl --deviation 0.02   # random weights of that shape
    python benchmarks/syncing.py GSM8K.jsonl --whole            # a server with no backend

It runs GRPO in bf16, and validates at the end, so that the server has the weights that are saved.
A sync's time includes the cast, the comparison and the check.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import etude

from workloads import LEARNING_RATE, STUDENT, Workload, rows, varied_reward

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import real_vllm

WORK = Workload("grpo", prompts=2, group_size=4, max_new_tokens=32)


def save_start(folder, deviation):
    if deviation:
        torch.manual_seed(0)
        config = AutoConfig.from_pretrained(STUDENT, initializer_range=deviation)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    else:
        model = AutoModelForCausalLM.from_pretrained(STUDENT, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(STUDENT).save_pretrained(folder)
    return str(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--deviation", type=float)
    parser.add_argument("--whole", action="store_true")
    args = parser.parse_args()

    flags = {"dtype": "bfloat16", "max_model_len": 512, **real_vllm.SPARSE}
    flags |= {"weight_transfer_config": None} if args.whole else {}
    train = rows(WORK, args.gsm8k, args.steps)
    with tempfile.TemporaryDirectory() as folder:
        model = save_start(Path(folder) / "start", args.deviation)
        with real_vllm.serve(model, **flags) as [server]:
            result = etude.train(
                method="grpo",
                model=model,
                out=f"{folder}/run",
                steps=args.steps,
                precision="bf16",
                rewards=[varied_reward],
                data={"train": train, "eval": train[:1]},
                optim={"lr": LEARNING_RATE},
                vllm={"url": server.url},
                sample={
                    "engine": "vllm",
                    "prompts": WORK.prompts,
                    "group_size": WORK.group_size,
                    "max_new_tokens": WORK.max_new_tokens,
                },
            )
            differing, total = server.differing(load_file(result.model / "model.safetensors"))
    synced = [row for row in result.metrics if "sampling/sync_bytes" in row]
    print("bytes sent:", ", ".join(f"{row['sampling/sync_bytes']:.2%}" for row in synced))
    print(f"median time: {median(row['time/sync'] for row in synced):.2f} s")
    print(f"{differing:,} of the server's {total:,} weights differ from the saved model's")


if __name__ == "__main__":
    main()
