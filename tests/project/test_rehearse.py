"""scripts/rehearse: its counter, its peak, and the counts that must not grow unseen."""

import sys
from itertools import accumulate as running_sums
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from etude.config.reading import Config
from etude.engine.attention.interface import Layer, SeqLens
from etude.engine.device import flash
from etude.engine.device.hardware import Hardware
from etude.engine.model.forward import ComputePath
from etude.engine.update.gradients import Loss, Objective, accumulate
from etude.metrics import Metrics

import flash_stand_in
import tiny

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import rehearsal
from counting import Counting, Work

H100 = rehearsal.CARDS["H100"]
QWEN3_1_7B = {  # with 3 of its 28 layers
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_counter_gives_values_that_were_worked_out_by_hand(mode):
    with mode(), Counting(lambda flop, moved, _: max(flop, moved)) as counting:
        x, weight, bias = meta(2, 5, 8), meta(4, 8), meta(4)
        y = torch.nn.functional.linear(x, weight)  # reads 160 + 64 bytes, and writes 80
        y.reshape(10, 4).T.contiguous().T.unsqueeze(0)  # one copy of 80, freed at once
        y += bias.expand(2, 5, 4)  # reads 80 + 8, and writes 80
        torch.ones(100).sum()  # on the host
    assert counting.whole == {"products": Work(1, 640, 304, 640), "other": Work(2, 0, 328, 328)}
    assert (counting.live, counting.peak) == (312, 392)


def test_attention_counts_only_the_pairs_that_it_scores():
    layer, query, key = Layer(0, 1.0, 3, None), meta(5, 4, 8), meta(7, 2, 8)
    with rehearsal.on_meta(H100) as counting:
        # The first sequence's queries see 1, 2 and 3 keys, and the second's 3 each.
        kernel = flash.Varlen(SeqLens([3, 2], [3, 4], True, 3), query.device)
        kernel.forward(layer, query, key, key)
    work = counting.whole["attention"]
    assert work.flop == 12 * 4 * 2 * 2 * 8
    assert work.bytes == 2 * 320 + 2 * 224 + 5 * 4 * 4 + 2 * 12  # with log-sum-exps and offsets


def test_the_rehearsed_peak_is_that_of_real_tensors():
    plain = tiny.model("qwen3", hidden_size=128, intermediate_size=1024)
    groups = tiny.groups(prompts=(30,) * 4, lengths=(30,) * 4)
    likelihood = Objective([Loss(lambda batch: batch.logprobs.sum())])
    real = tiny.policy(plain, Hardware(torch.device("cpu"), torch.float32))
    real.set_path(ComputePath("flash"))
    with flash_stand_in.kernels(), torch.profiler.profile(profile_memory=True) as profile:
        accumulate(real, likelihood, groups, Metrics())
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    allocated = max(running_sums(e.nbytes() for e in events if e.name() == "[memory]"))

    with rehearsal.on_meta(H100) as counting:
        hardware = rehearsal.MetaHardware(torch.device("meta"), torch.float32, memory=2**30)
        policy = tiny.policy(plain, hardware)
        policy.set_path(ComputePath("flash"))
        weights = counting.peak = counting.live
        accumulate(policy, likelihood, groups, Metrics())
    assert weights == pytest.approx(sum(p.nbytes for p in plain.parameters()), rel=0.01)
    assert counting.peak - weights == pytest.approx(allocated, rel=0.03)


def words(folder, **shape):
    """A model with no weights, and rows that make a tree of three levels."""
    AutoConfig.for_model("qwen3", **QWEN3_1_7B | shape).save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    rows = [{"prompt": f"Answer briefly. {n} is a number, and so what?"} for n in range(4)]
    return {
        "method": "grpo",
        "model": str(folder / "model"),
        "out": str(folder / "out"),
        "data.train": tiny.write_rows(folder / "rows.jsonl", [r | {"answer": "1"} for r in rows]),
        "sample.prompts": 4,
        "sample.group_size": 8,
    }


@pytest.mark.slow
@pytest.mark.skipif(not flash.reads_pages(), reason="this torch's kernel takes no page table")
def test_a_layer_of_qwen3_moves_no_more_bytes_and_runs_no_more_kernels(tmp_path):
    """When a change lowers these counts, lower them here and in docs/scaling.md."""
    sizes = {"rewards": [tiny.varied], "sample.max_new_tokens": 1020, "optim.token_budget": 32768}
    decoding, update = rehearsal.rehearse(Config.read(None, words(tmp_path) | sizes), H100)
    tokens, weights = update.layer.tokens, 2048 * (2 * 2048 + 2 * 1024 + 3 * 6144)
    assert tokens == pytest.approx(32768, rel=0.01)
    assert update.layer["products"].flop == 6 * tokens * weights
    assert update.layer["attention"].kernels == 2 * 3
    assert decoding.layer["products"].flop == 2 * 32 * weights
    assert decoding.layer["attention"].kernels == 1
    assert 55e9 < update.layer["other"].bytes < 59.5e9
    assert 50 <= decoding.layer.total("kernels") <= 54


@pytest.mark.slow
def test_the_command_takes_fp16_and_no_flash_on_a_t4_and_writes_nothing(tmp_path, capsys):
    more = {"method": "opd", "teacher.model": tmp_path / "model", "lora.rank": 4}
    given = words(tmp_path, num_hidden_layers=1) | more | {"sample.max_new_tokens": 4}
    rehearsal.main([*(f"{key}={value}" for key, value in given.items()), "--card", "T4"])
    printed = "".join(capsys.readouterr())
    assert "fp16, prefix tree, CUDA graph." in printed
    assert "A decoding step: 32 rows" in printed
    assert printed.count("of the card's 17.2 GB.") == 2
    assert "_flash_attention" not in printed
    assert not (tmp_path / "out").exists()
