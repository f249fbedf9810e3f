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
    """vLLM's routes, answered by plain transformers.

    With `scale_out` it has /inference/v1/generate, where prompt_logprob_start is "honoured" as in
    vLLM 0.36, "refused" as in 0.32, or "ignored".
    """

    scale_out, max_logprobs = None, 20

    def __init__(self, words=None, context=CONTEXT):
        self.model, self.words = tiny.model("qwen3", seed=1), words or tiny.tokenizer()
        self.context, self.lock = context, threading.Lock()
        self.spoil = lambda path, reply: reply
        self.scored = []  # each request's ids, and how many of them got entries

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
        if path == "/v1/completions":
            reply = self.score(body["prompt"], body, 0)
            return reply if isinstance(reply, tuple) else {"choices": [{"text": "", **reply}]}
        assert path == "/inference/v1/generate"
        if not self.scale_out:
            return 403, {"error": {"message": "Scale-out endpoints are disabled."}}
        if self.scale_out == "refused":
            return 400, {"error": {"message": "prompt_logprob_start requires token ids."}}
        params = body["sampling_params"]
        start = params["prompt_logprob_start"] if self.scale_out == "honoured" else 0
        return self.score(body["token_ids"], params, start)

    def score(self, ids, params, start):
        if len(ids) + params["max_tokens"] > self.context or start >= len(ids) - 1:
            return 400, {"error": {"message": "too long"}}
        if params["prompt_logprobs"] > self.max_logprobs:
            return 400, {"error": {"message": f"greater than max allowed: {self.max_logprobs}"}}
        rows = self.model(torch.tensor([ids])).logits[0].log_softmax(-1)
        names = self.words.decode if params.get("detokenize", True) else lambda _: None
        entries = [
            {
                i: {"logprob": max(-9999.0, float(row[i])), "decoded_token": names([i])}
                for i in [token, *row.topk(params["prompt_logprobs"]).indices.tolist()]
            }
            for row, token in zip(rows[start:], ids[start + 1 :], strict=False)
        ]
        self.scored.append((ids, len(entries)))
        return {"prompt_logprobs": [None] * (start + 1) + entries}
