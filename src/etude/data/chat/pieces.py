"""Tokens as text, one piece each, for people to read."""

from collections.abc import Sequence
from functools import lru_cache

from etude.data.chat.template import Template

_BROKEN = "\ufffd"  # what part of a character decodes as
_PATIENCE = 16  # tokens to wait for a character's end, which may never come


class Pieces:
    def __init__(self, template: Template) -> None:
        self._tokenizer = template.tokenizer
        # Decoded after a word, since some tokenizers drop the space at the start of a text.
        self._word = self._tokenizer.encode("a", add_special_tokens=False)
        self._skip = len(self._decode([]))
        self.text = lru_cache(maxsize=1 << 16)(lambda *ids: self._decode(ids)[self._skip :])

    def _decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([*self._word, *ids], clean_up_tokenization_spaces=False))

    def split(self, ids: Sequence[int]) -> list[str]:
        """A character that spans tokens goes to the one that ends it."""
        pieces, start, shown = [], 0, 0
        for stop in range(1, len(ids) + 1):
            text = self.text(*ids[start:stop])
            waits = text.endswith(_BROKEN) and stop < len(ids) and stop - start < _PATIENCE
            whole = text.rstrip(_BROKEN) if waits else text
            pieces.append(whole[shown:])
            start, shown = (start, max(shown, len(whole))) if waits else (stop, 0)
        return pieces


pieces_of = lru_cache(maxsize=1)(Pieces)
