"""A step on one GPU, on random weights of Qwen3's shapes, beside plain transformers.

The baseline is `generate`, then a padded forward and backward over whole logits, with the same
fp32 weights, bf16 compute and fused AdamW. It samples from a bf16 copy, which is faster for it.
"""

import argparse
import copy
import gc
import json
import random
import statistics
import string
import tempfile
import time

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import etude

from workloads import LEARNING_RATE, varied_reward

SHAPES = {"0.6B": (1024, 3072), "1.7B": (2048, 6144)}
VOCABULARY = 151_936
PROMPTS, GROUP, PROMPT_TOKENS, NEW_TOKENS = 16, 8, 256, 512
BASELINE_MICRO_BATCH = 8


def make_model(shape):
    width, mlp = SHAPES[shape]
    config = AutoConfig.for_model(
        "qwen3", vocab_size=VOCABULARY, hidden_size=width, intermediate_size=mlp,
        num_hidden_layers=28, num_attention_heads=16, num_key_value_heads=8, head_dim=128,
        tie_word_embeddings=True, eos_token_id=0,
    )  # fmt: skip
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cpu().eval()


def make_tokenizer():
    """A token a character, and filler up to Qwen3's vocabulary."""
    tokens = ["<eos>", *string.printable]
    tokens += [f"<{n}>" for n in range(VOCABULARY - len(tokens))]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")


def run_etude(student, teacher, tokenizer, prompts, steps):
    own = {"method": "grpo", "rewards": [varied_reward]}
    if teacher:
        own = {"method": "opd", "teacher": {"model": teacher, "tokenizer": tokenizer}}
    with tempfile.TemporaryDirectory() as out:
        rows = etude.train(
            model=student,
            tokenizer=tokenizer,
            out=out,
            steps=steps,
            data={"train": [{"prompt": prompt} for prompt in prompts]},
            sample={"prompts": PROMPTS, "group_size": GROUP, "max_new_tokens": NEW_TOKENS},
            optim={"lr": LEARNING_RATE},
            **own,
        ).metrics
    keys = ["step_time", "time/sample", "time/credit", "time/update"]
    keys += ["sampling/sampling_logp_difference/mean", "completions/mean_length"]
    return [{key: row[key] for key in keys} for row in rows]


def run_plain(student, teacher, tokenizer, prompts, steps):
    sampler, policy = copy.deepcopy(student).cuda(), copy.deepcopy(student).cuda().float()
    teacher = teacher and copy.deepcopy(teacher).cuda()
    adamw = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, fused=True)
    ids = tokenizer(prompts, return_tensors="pt").input_ids.cuda().repeat_interleave(GROUP, 0)
    rows = []
    for _ in range(steps):
        start = time.perf_counter()
        sampler.load_state_dict(policy.state_dict())
        sequences = sampler.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=True,
            top_k=0, pad_token_id=0,
        )  # fmt: skip
        torch.cuda.synchronize()
        sampled = time.perf_counter()
        for part in sequences.split(BASELINE_MICRO_BATCH):
            inputs = {"input_ids": part[:, :-1], "logits_to_keep": NEW_TOKENS, "use_cache": False}
            with torch.autocast("cuda", torch.bfloat16):
                logprobs = policy(**inputs).logits.log_softmax(-1)
                if teacher:
                    with torch.no_grad():
                        target = teacher(**inputs).logits.log_softmax(-1)
                    loss = (logprobs.exp() * (logprobs - target)).sum(-1)
                else:
                    advantages = torch.randn(len(part), 1, 1, device="cuda")
                    loss = -advantages * logprobs.gather(-1, part[:, -NEW_TOKENS:, None])
            loss.mean().backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
        torch.cuda.synchronize()
        rows.append({"step_time": time.perf_counter() - start, "time/sample": sampled - start})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="the first is not counted")
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), make_tokenizer()
    prompts = ["".join(rng.choices(string.ascii_letters, k=PROMPT_TOKENS)) for _ in range(PROMPTS)]
    small, large = make_model("0.6B"), make_model("1.7B")
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for work, models_ in {"grpo 1.7B": (large, None), "opd 0.6B from 1.7B": (small, large)}.items():
        for run in (run_etude, run_plain):
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            rows = run(*models_, tokenizer, prompts, steps)[1:]
            result = {key: round(statistics.mean(r[key] for r in rows), 3) for key in rows[0]}
            peak = round(torch.cuda.max_memory_allocated() / 1e9, 1)
            print(work, run.__name__, json.dumps({**result, "peak_gb": peak}), flush=True)


if __name__ == "__main__":
    main()
