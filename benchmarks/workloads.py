"""The work that both trainers are given, and the report that each one prints."""

import argparse
import json
import resource
import sys
import tempfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
HYBRID, SEEING = "qwen3_5_text", "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_SIDE = 512  # one tile, of 64 tokens
PAIR_PROMPT, PAIR_REPLY = 500, 100
LEARNING_RATE = 1e-6
# For SDPO, every sample counts as a success, so each has a demonstration and none is skipped.
DEMONSTRATION = "\n\nA correct answer is:\n\n{}\n\nNow answer the question."


@dataclass(frozen=True)
class Workload:
    method: str
    prompts: int = 4
    group_size: int = 8
    max_new_tokens: int = 128
    shots: int = 0
    model: str = STUDENT
    pairs: bool = False  # the rows hold the replies

    def published(self) -> str:
        """The model's name, or its folder."""
        return _small_hybrid() if self.model == HYBRID else self.model


def _small_hybrid():
    """A random Qwen3.5 of 56M weights, with SmolLM2's tokenizer. Both trainers load one copy."""
    import torch
    from filelock import FileLock
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    folder, tokenizer = (
        Path(tempfile.gettempdir()) / "etude-qwen3.5",
        AutoTokenizer.from_pretrained(STUDENT),
    )
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 8, "head_dim": 128}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1}
    sizes |= {"linear_num_key_heads": 4, "linear_num_value_heads": 4}
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    with FileLock(f"{folder}.lock"):
        if not (folder / "tokenizer.json").exists():
            torch.manual_seed(0)
            config = AutoConfig.for_model(HYBRID, **sizes, **tokens, tie_word_embeddings=True)
            AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
    return str(folder)


WORKLOADS = {
    "grpo": Workload("grpo"),
    "opd": Workload("opd"),
    "sdpo": Workload("sdpo"),
    "rloo": Workload("rloo"),
    "dpo": Workload("dpo", prompts=16, group_size=2),
    "grpo-4shot": Workload("grpo", max_new_tokens=64, shots=4),
    "grpo-hybrid": Workload("grpo", max_new_tokens=64, shots=4, model=HYBRID),
    "grpo-images": Workload("grpo", prompts=2, max_new_tokens=32, model=SEEING),
    "dpo-pairs": Workload("dpo", group_size=1, pairs=True),
    "reward-model": Workload("reward_model", group_size=1, pairs=True),
    "sft": Workload("sft", prompts=32, group_size=1),
}


def rows(workload: Workload, gsm8k: Path, steps: int) -> list[dict]:
    """The first rows of GSM8K as chat prompts, in the order that both trainers take them."""
    if workload.model == SEEING:
        from etude.data.read.generated import shapes

        asked = [{"role": "user", "content": "Describe this picture."}]
        drawn = islice(shapes(), workload.prompts * steps)
        return [{"prompt": asked, "image": row["image"]} for row in drawn]
    problems = [json.loads(line) for line in gsm8k.read_text(encoding="utf-8").splitlines()]
    if workload.pairs:
        return _pairs(problems, workload.prompts * steps)
    shots = "".join(
        f"Question: {shot['question']}\nAnswer: {shot['answer']}\n\n"
        for shot in problems[1000 : 1000 + workload.shots]
    )
    result = []
    for problem in problems[: workload.prompts * steps]:
        row = {"prompt": [{"role": "user", "content": shots + problem["question"]}]}
        if workload.method == "sft":
            row["completion"] = [{"role": "assistant", "content": problem["answer"]}]
        result.append(row)
    return result


def _pairs(problems, count):
    """Prompts and replies of so many tokens, cut from the problems' text."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(STUDENT)
    ids = (token for row in problems for token in tokenizer.encode(" ".join(row.values())))

    def said(role, tokens):
        return [{"role": role, "content": tokenizer.decode([*islice(ids, tokens)]).strip()}]

    return [
        {"prompt": said("user", PAIR_PROMPT)}
        | {side: said("assistant", PAIR_REPLY) for side in ("chosen", "rejected")}
        for _ in range(count)
    ]


def precision():
    """The faster on this machine, which etude takes by default."""
    from etude.engine.device.hardware import Hardware

    return Hardware.choose("cpu").precision


def varied_reward(completion_ids, **_):
    """Differs within every group, so that neither trainer can skip one."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def arguments(description, **more):
    """What both runners are told on their command line."""
    parser = argparse.ArgumentParser(description=description)
    for name, kind in {
        "workload": WORKLOADS.__getitem__,
        "gsm8k": Path,
        "steps": int,
        **more,
    }.items():
        parser.add_argument(name, type=kind)
    parser.add_argument("--padded", action="store_true", help="etude's path for other models")
    parser.add_argument("--options", type=json.loads, default={}, help="more settings, as JSON")
    return parser.parse_args()


def report(steps: list[dict], compiles: bool = False, **extra) -> None:
    """Print one JSON line: each step's `seconds` and `tokens`, and the peak memory.

    If it `compiles`, that includes the largest process that it started.
    """
    unit = 1 if sys.platform == "darwin" else 1024
    parent, child = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    peak = (parent.ru_maxrss + child.ru_maxrss * compiles) * unit
    print(json.dumps({"steps": steps, "peak_memory": peak, **extra}))
