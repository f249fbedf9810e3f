"""Run one workload in TRL. `compare.py` starts this in a process of its own."""

import tempfile
import time

import torch
import trl
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)
from turns import use_own_clock

from workloads import (
    DEMONSTRATION,
    IMAGE_SIDE,
    LEARNING_RATE,
    PAIR_REPLY,
    SEEING,
    STUDENT,
    TEACHER,
    arguments,
    precision,
    report,
    rows,
    varied_reward,
)


class Clock(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds.append(time.perf_counter() - self.start)


def trainer_options(out, work, steps, micro_batch):
    return {
        "output_dir": out,
        "max_steps": steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": work.prompts * work.group_size // micro_batch,
        "learning_rate": LEARNING_RATE,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def build(work, data, options):
    def load(name):
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    if work.method == "sft":
        config = trl.SFTConfig(**options)
        return trl.SFTTrainer(load(STUDENT), args=config, train_dataset=Dataset.from_list(data))
    if work.pairs:
        name = {"dpo": "DPO", "reward_model": "Reward"}[work.method]
        config = getattr(trl, f"{name}Config")(**options, model_init_kwargs={"dtype": "float32"})
        return getattr(trl, f"{name}Trainer")(
            STUDENT, args=config, train_dataset=Dataset.from_list(data)
        )
    rewarded = {"reward_funcs": varied_reward, "train_dataset": Dataset.from_list(data)}
    if work.method == "dpo":
        from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

        # It counts prompts, and samples two replies to each, a micro-batch at a time.
        steps = work.prompts // options["per_device_train_batch_size"]
        options = {**options, "gradient_accumulation_steps": steps, "temperature": 1.0}
        config = OnlineDPOConfig(**options, max_new_tokens=work.max_new_tokens)
        tokenizer = AutoTokenizer.from_pretrained(STUDENT)
        return OnlineDPOTrainer(
            load(STUDENT), load(STUDENT), args=config, processing_class=tokenizer, **rewarded
        )
    options = {**options, "max_completion_length": work.max_new_tokens, "shuffle_dataset": False}
    grouped = {**options, "num_generations": work.group_size}
    grouped["model_init_kwargs"] = {"dtype": torch.float32}
    if work.method == "grpo":
        config, model = trl.GRPOConfig(**grouped, loss_type="grpo"), work.published()
        if work.model == SEEING:
            size = {"longest_edge": IMAGE_SIDE}
            rewarded["processing_class"] = AutoProcessor.from_pretrained(
                model, size=size, padding_side="left"
            )
            model = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
            model.model.vision_model.requires_grad_(False)  # as etude's is
            model.model.connector.requires_grad_(False)
            config.model_init_kwargs = None
        return trl.GRPOTrainer(model, args=config, **rewarded)
    if work.method == "rloo":
        return trl.RLOOTrainer(STUDENT, args=trl.RLOOConfig(**grouped, beta=0.05), **rewarded)
    if work.method == "sdpo":
        from trl.experimental.sdpo import SDPOConfig, SDPOTrainer

        config = SDPOConfig(
            **grouped,
            distillation_mode="topk_logits",
            distillation_topk=100,
            distillation_alpha=0.5,
            distillation_add_tail=True,
            success_reward_threshold=0.0,
            reprompt_template="{prompt}{solution}{feedback}",
            solution_template=DEMONSTRATION.format("{successful_previous_attempt}"),
        )
        return SDPOTrainer(STUDENT, args=config, **rewarded)
    # The distillation trainer has no groups, so each prompt is listed once per sample.
    repeated = [row for row in data for _ in range(work.group_size)]
    return trl.DistillationTrainer(
        model=load(STUDENT),
        teacher_model=load(TEACHER),
        args=trl.DistillationConfig(**options, beta=1.0),
        train_dataset=Dataset.from_list(repeated),
    )


def count_sampled_tokens(trainer):
    lengths, generate = [], trainer._generate

    def counting(*inputs):
        result = generate(*inputs)
        lengths.extend(result[3].sum(1).tolist())
        return result

    trainer._generate = counting
    return lengths


def main():
    args = arguments(__doc__, micro_batch=int)
    use_own_clock()

    work = args.workload
    data = rows(work, args.gsm8k, args.steps)
    episodes = work.prompts * work.group_size
    with tempfile.TemporaryDirectory() as out:
        options = trainer_options(out, work, args.steps, args.micro_batch)
        options |= {"bf16": precision() == "bf16"} | args.options
        trainer, clock = build(work, data, options), Clock()
        trainer.add_callback(clock)
        sampled = count_sampled_tokens(trainer) if work.method == "dpo" and not work.pairs else []
        trainer.train()

    if work.pairs:
        tokens = [2 * PAIR_REPLY * episodes] * args.steps
    elif work.method == "sft":
        tokenizer = AutoTokenizer.from_pretrained(STUDENT)
        # The reply and its end token.
        lengths = [len(tokenizer.encode(row["completion"][0]["content"])) + 1 for row in data]
        tokens = [sum(lengths[i : i + episodes]) for i in range(0, len(lengths), episodes)]
    elif work.method == "dpo":  # it logs no lengths, and gives rewards padded ids
        tokens = [sum(sampled[i : i + episodes]) for i in range(0, len(sampled), episodes)]
    else:
        logs = [log for log in trainer.state.log_history if "completions/mean_length" in log]
        tokens = [log["completions/mean_length"] * episodes for log in logs]
    report([{"seconds": s, "tokens": t} for s, t in zip(clock.seconds, tokens, strict=True)])


if __name__ == "__main__":
    main()
