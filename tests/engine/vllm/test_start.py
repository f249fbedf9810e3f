"""What `etude check` says of GPUs that are not here, for a model that is only a config."""

import re
import sys

import pytest
from transformers import AutoConfig

import etude
from etude.config.reading import Config, parse_words
from etude.errors import InputError

import tiny
import vllm_stand_in

# By hand: 16 × (4 × 8192² + 3 × 8192 × 32768) weights, 34.4 GB in bf16, and 0.52 MB a cached token.
SHAPE = {
    "num_hidden_layers": 16,
    "hidden_size": 8192,
    "intermediate_size": 32768,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "max_position_embeddings": 32768,
    "sliding_window": None,
}
SHORT = {"max_model_len": 1024}


@pytest.fixture
def check(tmp_path, monkeypatch):
    vllm_stand_in.install(lambda *entry: monkeypatch.setitem(sys.modules, *entry))

    def report(vllm=None, method="grpo", window=None, **changes):
        config = AutoConfig.for_model("mistral", **tiny.TOKENS | SHAPE | {"sliding_window": window})
        config.save_pretrained(tmp_path / "model")
        changes |= {"model": tmp_path / "model", "device": "auto", "precision": "auto"}
        changes |= {} if vllm is None else {"sample.engine": "vllm", "vllm": vllm}
        settings = tiny.settings(method, tmp_path / "run", **changes)
        return etude.check(nproc=16, gpu_memory=80, **settings)

    return report


def gigabytes(report):
    return float(re.search(r"About ([\d.]+) GB", report)[1])


@pytest.mark.parametrize(
    ("vllm", "words"),
    [
        ({"options": SHORT}, r"vLLM 25\.8 GB .* weights take 34\.4 GB.* Raise vllm\.memory"),
        ({"memory": 0.5}, r"at least 17\.2 GB more.* lower vllm\.options\.max_model_len"),
        ({"memory": 0.15, "tensor_parallel": 2}, r"weights take 17\.2 GB"),
    ],
)
def test_an_engine_that_is_too_small_is_refused(vllm, words, check):
    with pytest.raises(InputError, match=words):
        check(vllm)


@pytest.mark.parametrize(
    ("vllm", "window"),
    [
        ({"memory": 0.5, "options": SHORT}, None),
        ({"tensor_parallel": 2, "options": SHORT}, None),
        ({"memory": 0.5}, 1024),
    ],
)
def test_one_that_is_large_enough_is_not(vllm, window, check):
    assert "unlikely to fit" not in check(vllm, window=window)


def test_the_estimate_counts_an_engine_that_sleeps_in_updates(check):
    report = check({"memory": 0.9})
    # Its share, beside a sixteenth of 17.2 billion weights and their two moments.
    assert gigabytes(report) == pytest.approx(0.9 * 85.9 + 12 * 17.2 / 16, abs=1)
    assert "unlikely to fit" in report


def test_the_estimate_counts_the_copy_that_a_validation_samples_from(check):
    rewarded = check(method="sft", rewards=[tiny.varied], **{"data.holdout": 2})
    assert gigabytes(rewarded) > 34.4 + 12 * 17.2 / 16 > gigabytes(check(method="sft"))


def test_a_plan_needs_no_vllm_and_says_that_the_run_will(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    report = check({"memory": 0.5, "options": SHORT})
    assert re.search(r"Warning: .*vLLM is not installed", report)
    assert gigabytes(report) > 34.4


def test_options_from_the_command_line_have_their_types():
    words = ["grpo", "vllm.options.max_model_len=8192", "vllm.options.enforce_eager=false"]
    options = Config.read(*parse_words(words)).settings.vllm.options
    assert options == {"max_model_len": 8192, "enforce_eager": False}
