"""A model behind vLLM's completions API, which reports the log-prob of each token of a prompt."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from etude.config.tables.models import TeacherSettings
from etude.data.chat.template import Template
from etude.errors import EndpointError, InputError
from etude.remote.endpoint import Endpoint, at_the_start

# JSON has no −∞, so vLLM sends −9999. As an advantage, one of those would be the whole gradient.
_SENT_IF_IMPOSSIBLE, _IMPOSSIBLE = -9999.0, -50.0
_ROUNDING = 1e-3  # how far above 0 a log-prob may be
_PROBE = "Étude no. 12345 isn't  easy:\n\tdef f(x): return x**2  # 练习曲 🎹"
_PROBED_IDS = 96


class TeacherServer:
    def __init__(self, key: str, settings: TeacherSettings) -> None:
        """Raises InputError unless the server is alive."""
        if not isinstance(settings.model, str):
            raise InputError(f"With {key}.url, {key}.model is the name that the server gives it.")
        self._key, self._model, self._endpoint = key, settings.model, Endpoint(key, settings)
        self._where = f"{key}: the server at {self._endpoint.url}"
        weakref.finalize(self, self._endpoint.close)
        with at_the_start():
            cards = self._endpoint.models(self._model)
        card = cards.get(self._model, {})  # an adapter's has no length, but its parent's has
        length = card.get("max_model_len") or cards.get(card.get("parent"), {}).get("max_model_len")
        # A request must generate a token, which needs a place too.
        self.context = length - 1 if isinstance(length, int) else None

    def check(self, template: Template) -> None:
        """Refuse a server whose replies do not fit, or whose tokenizer is not the template's."""
        tokenizer = template.tokenizer
        text = tokenizer.encode(_PROBE, add_special_tokens=False)
        # Not every added token: one that the model has no embedding for can crash the server.
        spread = range(0, tokenizer.vocab_size, max(1, tokenizer.vocab_size // _PROBED_IDS))
        ids = [text[0], template.end_id, *reversed(spread), *text][: self.context]
        with at_the_start():
            # This comes first, as a server with another tokenizer may lack some of those ids.
            if (theirs := self._tokenize(_PROBE)) not in (None, text):
                self._entries([[0, 1]])  # refuses llama.cpp, whose /tokenize takes other fields
                raise self._another_tokenizer("it cuts a test sentence into other ids")
            [entries] = self._entries([ids])
        compared = False
        for token, entry in zip(ids[1:], entries, strict=True):
            # Releases differ on a token's leading space, and on parts of a character.
            ours, seen = tokenizer.decode([token]).strip(), entry.get("decoded_token") or ""
            if ours and "\ufffd" not in ours and (seen := str(seen).lstrip("▁Ġ").strip()):
                compared = True
                if seen != ours.lstrip("▁Ġ").strip():
                    raise self._another_tokenizer(f"id {token} is {seen!r} there, {ours!r} here")
        if theirs is None and not compared:
            raise InputError(
                f"{self._where} has no /tokenize and names no token in its replies, so its "
                "tokenizer cannot be checked. Start it with its tokenizer."
            )

    def _tokenize(self, text: str) -> Any:
        """None where there is no such route, as behind a gateway that passes only /v1."""
        body = {"model": self._model, "prompt": text, "add_special_tokens": False}
        try:
            reply = self._endpoint.request("../tokenize", body)
        except EndpointError as error:
            if not error.status:
                raise
            return None
        return reply.get("tokens") if isinstance(reply, dict) else None

    def logprobs(
        self, prompts: Sequence[Sequence[int]], completions: Sequence[Sequence[int]]
    ) -> list[Tensor]:
        """Each completion's log-probs after its prompt, at temperature 1."""
        texts = [(*prompt, *ids) for prompt, ids in zip(prompts, completions, strict=True)]
        distinct = [*dict.fromkeys(texts)]
        found = dict(zip(distinct, self._entries(distinct), strict=True))
        results = []
        for prompt, text in zip(prompts, texts, strict=True):
            sent = [entry["logprob"] for entry in found[text][len(prompt) - 1 :]]
            values = torch.tensor(sent, dtype=torch.float32)
            results.append(values.masked_fill(values <= _SENT_IF_IMPOSSIBLE, _IMPOSSIBLE))
        return results

    def _entries(self, texts: Sequence[Sequence[int]]) -> list[list[dict[str, Any]]]:
        """For each text, what the server says of every token but the first."""
        # With 0, each position has only the text's own token.
        shared = {"model": self._model, "max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0}
        replies = self._endpoint.map("completions", [{**shared, "prompt": ids} for ids in texts])
        return [self._checked(*pair) for pair in zip(texts, replies, strict=True)]

    def _checked(self, ids: Sequence[int], reply: Any) -> list[dict[str, Any]]:
        if isinstance(reply, EndpointError):
            raise reply
        try:
            pairs = zip(ids[1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True)
            entries = [position[str(token)] for token, position in pairs]
            wrong = [e["logprob"] for e in entries if not -math.inf <= e["logprob"] <= _ROUNDING]
        except (LookupError, TypeError, ValueError):
            raise EndpointError(
                f"{self._where} has no prompt_logprobs for the tokens that were sent. A teacher's "
                "server must report them, as vLLM does and llama.cpp does not."
            ) from None
        if wrong:
            raise EndpointError(f"{self._where} gave {wrong[0]} as a log-prob.")
        return entries

    def _another_tokenizer(self, sign: str) -> InputError:
        return InputError(
            f"{self._where} has another tokenizer than the one loaded here: {sign}. Set "
            f"{self._key}.tokenizer to the server's."
        )
