"""Saved samples, as the page shows them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from etude.config.sharing import secrets_of
from etude.hiding import hide, hide_tokens

Table = Mapping[str, Any]

# What the model read and wrote loses only keys: it keeps its URLs' other queries, for instance.
_MODELS_TEXT = ("prompt", "system", "completion", "answer")
_THUMBNAILS = re.compile(r'\{("<image:\w{16}>": "data:image/jpeg;base64,[\w+/=]*"(, )?)+\}')


def shown_rows(rows: Iterable[Table], configs: Sequence[Table]) -> list[dict[str, Any]]:
    keys = secrets_of(*configs, words=False)
    strict, lenient = partial(hide, also=secrets_of(*configs)), partial(hide, also=keys)

    def shown(key: str, row: Table) -> Any:
        if key == "per_token" and (tokens := row[key]):
            whole = "left_out" not in tokens or "turns" in tokens  # a turn has its own text
            middle = {} if whole else {"middle": _middle(row["completion"], tokens)}
            return hide_tokens(tokens | middle, keys)
        if key == "thumbnails" and _THUMBNAILS.fullmatch(json.dumps(row[key])):
            return row[key]  # in which a run of letters may look like a key
        if key == "played" and isinstance(played := row[key], Mapping) and "turns" in played:
            return {name: (lenient if name == "turns" else strict)(played[name]) for name in played}
        return (lenient if key in _MODELS_TEXT else strict)(row[key])

    return [{strict(key): shown(key, row) for key in row} for row in rows]


def _middle(completion: str, tokens: Table) -> str:
    """The text between a long completion's first saved tokens and its last.

    Special tokens are among those, but not in the text, so a token that does not fit is passed.
    """
    cut, text = tokens["left_out"][0], completion.removeprefix(tokens.get("opening", ""))
    first, *head = tokens["text"][:cut]
    # Some tokenizers drop the space at the start of a text.
    for piece in [first if text.startswith(first) else first.lstrip(" "), *head]:
        text = text.removeprefix(piece)
    for piece in reversed(tokens["text"][cut:]):
        text = text.removesuffix(piece)
    return text
