"""Run one workload in TRL. `compare.py` starts this in a process of its own."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from turns import use_own_clock
from workloads import LEARNING_RATE, STUDENT, TEACHER, WORKLOADS, report, rows, varied_reward


class Clock(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds.append(time.perf_counter() - self.start)


def build(work, data, options):
    def load(name):
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    if work.method == "sft":
        config = trl.SFTConfig(**options)
        return trl.SFTTrainer(load(STUDENT), args=config, train_dataset=Dataset.from_list(data))
    options = {**options, "max_completion_length": work.max_new_tokens, "shuffle_dataset": False}
    if work.method == "grpo":
        config = trl.GRPOConfig(**options, num_generations=work.group_size, loss_type="grpo")
        return trl.GRPOTrainer(
            load(STUDENT), varied_reward, args=config, train_dataset=Dataset.from_list(data)
        )
    # The distillation trainer has no groups, so each prompt is listed once per sample.
    repeated = [row for row in data for _ in range(work.group_size)]
    return trl.DistillationTrainer(
        model=load(STUDENT),
        teacher_model=load(TEACHER),
        args=trl.DistillationConfig(**options, beta=1.0),
        train_dataset=Dataset.from_list(repeated),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("steps", type=int)
    parser.add_argument("micro_batch", type=int)
    parser.add_argument("--options", type=json.loads, default={}, help="more TRL settings, as JSON")
    args = parser.parse_args()
    use_own_clock()

    work = WORKLOADS[args.workload]
    data = rows(work, args.gsm8k, args.steps)
    episodes = work.prompts * work.group_size
    with tempfile.TemporaryDirectory() as out:
        options = {
            "output_dir": out,
            "max_steps": args.steps,
            "per_device_train_batch_size": args.micro_batch,
            "gradient_accumulation_steps": episodes // args.micro_batch,
            "learning_rate": LEARNING_RATE,
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
            "train_sampling_strategy": "sequential",
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
            **args.options,
        }
        trainer, clock = build(work, data, options), Clock()
        trainer.add_callback(clock)
        trainer.train()

    if work.method == "sft":
        tokenizer = AutoTokenizer.from_pretrained(STUDENT)
        # The reply and its end token.
        lengths = [len(tokenizer.encode(row["completion"][0]["content"])) + 1 for row in data]
        tokens = [sum(lengths[i : i + episodes]) for i in range(0, len(lengths), episodes)]
    else:
        logs = [log for log in trainer.state.log_history if "completions/mean_length" in log]
        tokens = [log["completions/mean_length"] * episodes for log in logs]
    report([{"seconds": s, "tokens": t} for s, t in zip(clock.seconds, tokens, strict=True)])


if __name__ == "__main__":
    main()
