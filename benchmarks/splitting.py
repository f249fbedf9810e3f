"""Measure what splitting saves of a rank's resident memory, on CPU ranks under Linux.

A rank's base is what it holds after an update on a few tokens: its weights and their gradients.
One rank then trains on one long row, and the figure is the highest peak of any rank above its base.
A mixture, which is sharded, is measured by the bytes of experts that a rank computes a layer with.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from transformers import AutoConfig, AutoModelForCausalLM

from etude.config.tables.models import LoraSettings
from etude.engine.device.hardware import Hardware
from etude.engine.load.policy import Policy
from etude.engine.load.source import Source
from etude.engine.mesh import Mesh
from etude.engine.parallel.sharding import local
from etude.engine.update.gradients import Loss, Objective, accumulate
from etude.episode import Episode, Task
from etude.metrics import Metrics

from shapes import make_tokenizer

VOCABULARY = 8192
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 512, "num_hidden_layers": 8, "head_dim": 64}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 1536}
EXPERTS = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 512}


def status(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def update(policy, tokens):
    episode = Episode(Task("", prompt_ids=(1,)))
    episode.append(torch.randint(100, (tokens,)).tolist(), trainable=True)
    groups = [[episode]] * (policy.peers.rank == 0)
    accumulate(policy, Objective([Loss(lambda batch: batch.logprobs.sum())]), groups, Metrics())


def measure(rank, args, folder, model, axes):
    torch.set_num_threads(1)
    size = Mesh(**axes).processes
    if size > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    hardware = Hardware.choose("cpu", args.precision, Mesh(**axes, group=Mesh.world().group))
    source, lora = Source.find("model", model), LoraSettings()
    policy = Policy(source, hardware, 1024, lora, checkpointing=args.checkpointing, samples=False)
    held = [0]
    for layer in policy.module.modules():
        if hasattr(layer, "gate_up_proj"):
            layer.register_forward_pre_hook(
                lambda x, _: held.append(sum(local(p).nbytes for p in x.parameters()))
            )
    update(policy, 16)
    base = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    update(policy, 256 if max(held) else args.tokens)
    found = hardware.mesh.gather((status("VmHWM") - base, max(held)))
    if not rank:
        torch.save([*map(max, zip(*found, strict=True))], f"{folder}/found")


def run(args, model, **axes):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (args, folder, model, axes), Mesh(**axes).processes)
        return torch.load(f"{folder}/found")


def saved(folder, kind, **changes):
    config = AutoConfig.for_model(kind, **SIZES | changes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    make_tokenizer(VOCABULARY).save_pretrained(folder)
    return folder


def report(what, before, after):
    print(f"{what}: {before / 1e6:,.0f} MB → {after / 1e6:,.0f} MB, {after / before:.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("axis", choices=["context", "experts"])
    parser.add_argument("--model", help="by default, a small random Qwen3")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--checkpointing", action="store_true")
    args = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors are not resident
    with tempfile.TemporaryDirectory() as folder:
        if args.axis == "context":
            model = args.model or saved(folder, "qwen3")
            one, four = run(args, model), run(args, model, replicate=4, context=4)
            report("above the base, one rank → context=4", one[0], four[0])
        else:
            model = args.model or saved(folder, "qwen3_moe", num_hidden_layers=2, **EXPERTS)
            sharded, split = run(args, model, shard=4), run(args, model, shard=4, experts=4)
            report("a layer's experts, four shards → experts=4", sharded[1], split[1])
            report("above the base", sharded[0], split[0])


if __name__ == "__main__":
    main()
