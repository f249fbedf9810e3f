"""Teachers unlike the student: a SentencePiece tokenizer, and a stand-in for a server."""

import threading

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tiny

CONTEXT = 256


def sentencepiece(kind="legacy", template=None, fallback=True):
    """Its normaliser changes text, and it puts a space in front, in either of two ways."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "H")]
    words = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256 * fallback))]
    words += [*"▁abcdefghijklmnopqrstuvwxyzH<>/]é中", *map("".join, merges)]
    if kind == "unigram":
        model = models.Unigram([(word, -1.0) for word in words], 0, fallback)
    else:
        vocabulary = {word: n for n, word in enumerate(words)}
        model = models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=fallback)
    core, steps = Tokenizer(model), [normalizers.NFKC()]
    if kind == "legacy":
        steps += [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.normalizer = normalizers.Sequence(steps)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
    )


class Scorer:
    """vLLM's routes, answered by plain transformers."""

    def __init__(self, words=None, context=CONTEXT):
        self.model, self.words = tiny.model("qwen3", seed=1), words or tiny.tokenizer()
        self.context, self.lock = context, threading.Lock()
        self.spoil = lambda path, reply: reply

    def __call__(self, path, body, headers):
        with self.lock:
            self.key = headers.get("Authorization")
            return self.spoil(path, self.answer(path, body))

    @torch.no_grad()
    def answer(self, path, body):
        if path == "/v1/models":
            return {"data": [{"id": "big", "max_model_len": self.context, "parent": None}]}
        if body["model"] != "big":
            return 404, {"error": "no such model"}
        if path == "/tokenize":
            special = body.get("add_special_tokens", True)
            return {"tokens": self.words.encode(body["prompt"], add_special_tokens=special)}
        assert (path, body["prompt_logprobs"]) == ("/v1/completions", 0)
        ids = body["prompt"]
        if len(ids) + body["max_tokens"] > self.context:
            return 400, {"error": {"message": "too long"}}
        rows = self.model(torch.tensor([ids])).logits[0].log_softmax(-1)
        entries = [
            {i: {"logprob": float(row[i]), "rank": 1, "decoded_token": self.words.decode([i])}}
            for row, i in zip(rows, ids[1:], strict=False)
        ]
        return {"choices": [{"text": "", "prompt_logprobs": [None, *entries]}]}
