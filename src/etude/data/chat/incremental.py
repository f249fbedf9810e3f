"""Tokenize a text that grows, such as a conversation turn by turn, without starting over."""

import re
from itertools import chain, pairwise
from typing import Any


class IncrementalEncoder:
    """Gives the ids of `tokenizer.encode`, which no merge carries across a special token.

    So a text is cut before such tokens, and the parts that the last text had are not done again.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._marks = re.compile("|".join(map(re.escape, _marks(tokenizer))) or "(?!)")
        self._last: dict[str, list[int]] = {}

    def encode(self, text: str, *, bos: bool) -> list[int]:
        if bos:  # what that adds, at either end, belongs to the whole
            return [*self._tokenizer.encode(text, add_special_tokens=True, verbose=False)]
        # A part keeps its mark, as some tokenizers treat the start of a text specially.
        cuts = [0, *(found.start() for found in self._marks.finditer(text)), len(text)]
        parts = [text[start:stop] for start, stop in pairwise(cuts) if start < stop]
        last = self._last
        self._last = ids = {
            part: last.get(part)
            or self._tokenizer.encode(part, add_special_tokens=False, verbose=False)
            for part in {*parts}
        }
        return [*chain.from_iterable(ids[part] for part in parts)]


def _marks(tokenizer: Any) -> list[str]:
    """The chat template's special tokens that are matched whatever comes before them."""
    added, template = tokenizer.added_tokens_decoder.values(), str(tokenizer.chat_template)
    if not tokenizer.is_fast or tokenizer.split_special_tokens or any(t.single_word for t in added):
        return []
    texts = {token.content for token in added}

    def apart(mark: str) -> bool:
        starts = tuple(mark[:length] for length in range(1, len(mark)))
        return not any(text.endswith(starts) or (mark in text and text != mark) for text in texts)

    plain = (t.content for t in added if t.special and not (t.normalized or t.lstrip))
    used = (text for text in plain if text in template or text == tokenizer.eos_token)
    return [*filter(apart, used)]
