"""Train TRL's GRPO as etude's `grpo` recipe does, and write its rewards as a metrics.jsonl.

The model, the prompts and their order, the verifier and the optimiser's settings are the recipe's.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
import trl
from datasets import Dataset

from etude.config.reading import Config
from etude.data.stream import TaskStream
from etude.rewards.rules.math_judge import judge
from etude.trainer.sizing import plan_for


def math(completions, answer, **_):
    return [judge(c[0]["content"], a)[0] for c, a in zip(completions, answer, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        plan = plan_for(Config.read("grpo", {"out": scratch, "seed": args.seed}))
        settings, sample = plan.settings, plan.settings.sample
        tasks = TaskStream(plan.train, args.seed).take(plan.steps * sample.prompts)
        config = trl.GRPOConfig(
            scratch,
            seed=args.seed,
            max_steps=plan.steps,
            num_generations=sample.group_size,
            per_device_train_batch_size=sample.group_size,
            gradient_accumulation_steps=sample.prompts,
            max_completion_length=sample.max_new_tokens,
            learning_rate=settings.optim.lr,
            lr_scheduler_type=settings.optim.decay,
            loss_type="grpo",
            shuffle_dataset=False,
            model_init_kwargs={"dtype": torch.float32},
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        rows = Dataset.from_list([{"prompt": t.messages, "answer": t.answer} for t in tasks])
        trainer = trl.GRPOTrainer(settings.model, math, config, rows)
        trainer.train()
    args.out.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(row) + "\n" for row in trainer.state.log_history if "reward" in row)
    (args.out / "metrics.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
