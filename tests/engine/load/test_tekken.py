"""With mistral_common installed, transformers prefers a tokenizer that has no chat template."""

import json
from base64 import b64encode

import pytest
from transformers import AutoTokenizer

import etude

import tiny

pytest.importorskip("mistral_common", reason="needs pip install mistral-common")


def test_a_folder_with_a_tekken_file_trains_as_one_without(tmp_path):
    def trained(name):
        given = {"model": str(base), "tokenizer": None}
        etude.train(**tiny.settings("sft", tmp_path / name, **given))
        return (tmp_path / name / "model/model.safetensors").read_bytes()

    tiny.save(base := tmp_path / "base", tiny.model("mistral"))
    without = trained("without")
    config = {"pattern": r"\S+|\s+", "version": "v3", "num_vocab_tokens": 256}
    config |= {"default_vocab_size": 356, "default_num_special_tokens": 100}
    vocab = [
        {"rank": n, "token_bytes": b64encode(bytes([n])).decode(), "token_str": None}
        for n in range(256)
    ]
    (base / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))

    assert "MistralCommon" in type(AutoTokenizer.from_pretrained(base)).__name__
    assert trained("with") == without
