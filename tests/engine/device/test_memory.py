"""The head's chunk and the cache are sized to the card."""

import re

import pytest
import torch
from transformers import Qwen3Config

import etude
from etude.commands.check import plan_for
from etude.config.reading import Config
from etude.engine.device.hardware import Hardware
from etude.engine.model.head import Head

import tiny

QWEN3_4B = Qwen3Config(
    vocab_size=151_936, hidden_size=2560, intermediate_size=9728, num_hidden_layers=36,
    num_attention_heads=32, num_key_value_heads=8, head_dim=128, tie_word_embeddings=True,
    architectures=["Qwen3ForCausalLM"],
)  # fmt: skip


@pytest.fixture
def four_billion(tmp_path):
    changes = {"model": tiny.save(tmp_path / "4b", QWEN3_4B), "tokenizer": None, "lora.rank": 16}
    return tiny.settings("grpo", tmp_path / "run", device="auto", precision="auto", **changes)


@pytest.mark.parametrize(
    ("gigabytes", "rows"), [(15, 220), (22.5, 441), (24, 441), (80, 1766), (141, 1766)]
)
def test_the_heads_chunk_follows_the_card(gigabytes, rows):
    card = Hardware(torch.device("cuda"), torch.bfloat16, memory=int(gigabytes * 2**30))
    head = Head(card, None, QWEN3_4B.vocab_size)
    assert (len(head.chunks(rows)), len(head.chunks(rows + 1))) == (1, 2)


def test_lora_on_a_4b_model_gets_long_micro_batches_on_24_gb(four_billion):
    said = etude.check(gpu_memory=24, **four_billion).splitlines()[-1]
    assert int(re.search(r"micro-batches of ([\d,]+)", said)[1].replace(",", "")) >= 1536
    assert "unlikely" not in said


def test_the_cache_is_charged_only_for_the_layers_that_decoding_copies(four_billion):
    def cache_bytes(**changes):
        plan = plan_for(Config.read(None, four_billion | changes), gpu_memory=24)
        plan.close()
        return plan.kv_budget * 36 * 2 * 8 * 128 * 2

    whole = cache_bytes()
    assert whole > 10e9  # of the 14 GB beside the weights and the margin
    gate_and_up = 36 * 2 * 2560 * 9728 * 2  # which are fused if they have no adapter
    less = whole - cache_bytes(**{"lora.targets": ["q_proj", "v_proj"]})
    assert less == pytest.approx(0.8 * gate_and_up, rel=0.1)
