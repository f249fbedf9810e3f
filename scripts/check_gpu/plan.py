"""The checks, most valuable first. A job holds those that can share their compiled code.

Compiling takes most of the time, so each compiled job has one model in one precision, and the wider
sweep is uncompiled. That sweep also tells a fault of the compiled code from one of the rest.
"""

from functools import partial
from itertools import combinations

import torch

from . import speed
from .agreement import KINDS, check_method, check_model, check_offload, check_ranks
from .learning import check_learning
from .workers import Check

METHODS = ["grpo", "opd", "sdpo", "ppo", "dpo", "kto", "sft", "reward_model"]
MECHANISMS = {
    "experts": "qwen2_moe",
    "a hybrid": "qwen3_5_text",
    "soft caps": "gemma2",
    "MLA": "deepseek_v3",
    "sinks": "gpt_oss",
}
AXES = ["shard", "replicate", "context", "tensor", "experts"]


def _named(subject, precision, settings):
    return f"{subject}, {precision}" + ", uncompiled" * (settings.get("compile") is False)


def _model(subject, precision, kind="qwen3", **settings):
    run = partial(check_model, kind, precision, **settings)
    return Check(_named(subject, precision, settings), run)


def _methods(methods, precision, **settings):
    return [
        Check(_named(name, precision, settings), partial(check_method, name, precision, **settings))
        for name in methods
    ]


def _dense(precision, **settings):
    return [
        _model("qwen3", precision, **settings),
        _model("preemption", precision, preempts=True, **settings),
    ]


def _ranks(axes, precision, **settings):
    """Two ranks for each axis. The ranks that the others leave over are shards."""
    ranks = 2 ** len(axes)
    name = f"{ranks} GPUs, {' and '.join(axes)}" + ", offloaded" * ("optim.offload" in settings)
    name = _named(name, precision, settings)
    settings |= {f"parallel.{axis}": 2 for axis in axes if axis not in ("shard", "replicate")}
    settings |= {"parallel.shard_size": ranks // 2} if "replicate" in axes else {}
    return [Check(name, partial(check_ranks, precision, ranks, **settings))]


def _several(cards):
    if cards >= 2:
        yield from (_ranks([axis], "fp32", compile=False) for axis in AXES)
        yield _ranks(["shard"], "fp32", compile=False, **{"optim.offload": True})
        yield from (_ranks([axis], "bf16") for axis in AXES)
    if cards >= 4:
        yield from (_ranks(pair, "fp32", compile=False) for pair in combinations(AXES, 2))


def _timing(name, run):
    return Check(f"speed: {name}", run, alone=True)


def jobs():
    yield [Check("learning: GRPO", partial(check_learning, "grpo"))]
    yield [
        Check("learning: SFT, to teach OPD", partial(check_learning, "sft")),
        Check("learning: OPD", partial(check_learning, "opd")),
    ]
    yield _dense("bf16")
    yield [
        Check("speed: compiling", speed.compile_layers),
        _timing("etude's step", speed.time_etude),
        _timing("the update's model-FLOP use", speed.flop_use),
        _timing("a decoding step, over reading", speed.time_decoding),
        _timing("beside the rehearsal", speed.beside_rehearsal),
        _timing("a profile", speed.profile),
    ]
    yield [
        _timing("plain transformers' step", speed.time_plain),
        _timing("a GRPO step, over plain transformers", speed.over_plain),
    ]
    yield [*_dense("fp16"), *_methods(["opd"], "fp16", **{"sample.top_p": 0.9})]
    yield from ([_model(name, "bf16", kind)] for name, kind in MECHANISMS.items())
    yield [_model("LoRA", "bf16", **{"lora.rank": 4})]
    yield [Check("speed: the rehearsal", speed.rehearse)]
    yield [_model("sinks", "fp32", "gpt_oss")]
    yield [_model("checkpointing", "bf16", **{"optim.activation_checkpointing": True})]
    yield _methods(METHODS[1:], "bf16")
    others = [kind for kind in KINDS if kind != "qwen3"]
    yield [
        *_dense("fp32", compile=False),
        *(_model(kind, "fp32", kind, compile=False) for kind in others),
        *_methods(METHODS, "fp32", compile=False),
    ]
    yield [
        *_dense("bf16", compile=False),
        *(_model(kind, "bf16", kind, compile=False) for kind in others),
        *_methods(["grpo", "ppo"], "fp16", compile=False),
    ]
    yield [Check(f"optim.offload, {x}", partial(check_offload, x)) for x in ("adamw", "muon")]
    yield from _several(torch.cuda.device_count())


def selected(texts):
    """The jobs, with only the checks that have one of the texts in their names, if any is given."""
    chosen = ([c for c in job if any(text in c.name for text in texts or [""])] for job in jobs())
    return [job for job in chosen if job]
