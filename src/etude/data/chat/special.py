"""Keep special-token text in data as text, while a chat template's own becomes tokens."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from etude.data.chat.incremental import IncrementalEncoder

# Between two Unicode noncharacters, which no template changes.
_STAND_IN = re.compile("\ufdd0([0-9]{1,7})\ufdd1")


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(words, key=len)[::-1])) or '(?!)'})")


class SpecialText:
    def __init__(self, tokenizer: Any, guarded: Iterable[int]) -> None:
        self._incremental = IncrementalEncoder(tokenizer)
        self._tokenizer = tokenizer
        added = {i: token.content for i, token in tokenizer.added_tokens_decoder.items()}
        self._ids = {text: i for i, text in added.items()}
        self._texts = {i: added[i] for i in guarded if i in added}
        self._guarded, self._added = _any_of(self._texts.values()), _any_of(self._ids)

    def escape(self, value: Any) -> Any:
        """`value` with a stand-in for each guarded token in its strings, however nested."""
        if isinstance(value, str):
            return self._guarded.sub(lambda found: f"\ufdd0{self._ids[found[0]]}\ufdd1", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list | tuple) else value

    def encode(self, text: str, *, bos: bool = False) -> list[int]:
        """Stand-ins are spelt out in ordinary tokens. `bos` adds the tokenizer's usual start."""
        if not _STAND_IN.search(text):
            return self._incremental.encode(text, bos=bos)
        ids = []
        for number, part in enumerate(self._added.split(text)):
            if number % 2:
                ids.append(self._ids[part])
                continue
            ids += self._tokenizer.encode(
                _STAND_IN.sub(lambda found: self._texts.get(int(found[1]), found[0]), part),
                add_special_tokens=bos and not number,
                split_special_tokens=True,
                verbose=False,
            )
        return ids
