"""A recipe in bf16 beside fp32: python benchmarks/precision.py grpo [lora.rank=16] [--seeds 0 1 2]

A processor that has no bf16 multiplies it some twenty times slower than fp32. There, a product's
inputs are widened and its result is rounded once, which is what one that has bf16 computes.
"""

import argparse
import json
import shutil
import tempfile
from functools import partial
from statistics import mean

import etude  # before torch, for its threads' settings

# isort: split
import torch

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


def has_bf16():
    return torch.cuda.is_available() or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def widened(kernel, keys, *tensors, **options):
    if tensors[0].dtype != torch.bfloat16:
        return kernel.call_boxed(keys, *tensors, **options)
    return kernel.call_boxed(keys, *(x.float() for x in tensors), **options).bfloat16()


def emulate_bf16():
    """Until the library that it returns is dropped."""
    library = torch.library.Library("aten", "IMPL")
    for name in PRODUCTS:
        kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
        library.impl(name, partial(widened, kernel), "CPU", with_keyset=True)
    return library


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("settings", nargs="*", help="KEY=VALUE, with the value in JSON")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--precisions", nargs="+", default=["bf16", "fp32"])
    parser.add_argument("--metric", default="eval/reward")
    given = parser.parse_args()
    extra = {key: json.loads(value) for key, value in (w.split("=", 1) for w in given.settings)}
    for precision in given.precisions:
        emulated = None if has_bf16() or precision == "fp32" else emulate_bf16()
        ends = []
        for seed in given.seeds:
            out = tempfile.mkdtemp()
            rows = etude.train(
                given.recipe, out=out, seed=seed, precision=precision, **extra
            ).metrics
            shutil.rmtree(out)
            start, *_, end = (row[given.metric] for row in rows if given.metric in row)
            ends.append(end)
            print(f"{precision}, seed {seed}: {start:.4f} → {end:.4f}", flush=True)
        print(f"{precision}{' (emulated)' * bool(emulated)}, mean: {mean(ends):.4f}", flush=True)
        del emulated


if __name__ == "__main__":
    main()
