"""Put `<hidden>` in place of secrets, in any text."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

HIDDEN = "<hidden>"
SECRET_NAME = re.compile(r"(?:^|[_-])(?:(?:api)?key|token|secret|password|passwd)$", re.IGNORECASE)
# Unlike `answer_key` or `stop_token`, whose values are ordinary words of the samples.
SURELY_SECRET = re.compile(
    r"(?:(?:api|access|auth|secret|private|hf)[_-]?(?:key|token)|^token|secret|password|passwd"
    r"|authorization)$",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 8  # a variable such as USE_TOKEN=1 holds none
_PLAIN_NAME = re.compile(r"[a-z_]{,15}")  # as in PROMPT_KEY=question

# In each pattern, the group is the secret.
LOGIN = re.compile(r"://([^/\s]*|[\w.-]+:(?![0-9]+/)[^\s@]*)@")
QUERY = re.compile(r"://[^\s?]*\?(\S+)")
# Some libraries' errors quote a URL without its scheme and host, or quote a request's headers.
_PARAMETER = re.compile(
    r"""[?&#][\w-]*(?:key|token|secret|password|passwd|sig|signature|auth)=([^\s&"'<>]+)""",
    re.IGNORECASE,
)
_BEARER = re.compile(r"\bBearer ((?=\S*[0-9_-])[\w.~+/=-]{8,})")
CREDENTIALS = (LOGIN, _PARAMETER, _BEARER)


def environment_secrets() -> set[str]:
    named = (
        (name, value.strip()) for name, value in os.environ.items() if SECRET_NAME.search(name)
    )
    return {
        value
        for name, value in named
        if len(value) >= _SHORTEST_SECRET
        and (SURELY_SECRET.search(name) or not _PLAIN_NAME.fullmatch(value))
    }


class Hider:
    def __init__(
        self, known: Iterable[str], patterns: Sequence[re.Pattern[str]] = (*CREDENTIALS, QUERY)
    ) -> None:
        self._patterns = [*patterns, *(re.compile(f"({re.escape(each)})") for each in known)]

    def __call__(self, value: Any) -> Any:
        """A copy of some text, or of lists and tables with text in them."""
        if isinstance(value, str):
            return self._pieces([value])[0]
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return [*map(self, value)] if isinstance(value, list | tuple) else value

    def tokens(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """A sample's `per_token`, where a secret is spread over tokens, and perhaps a `middle`."""
        texts, cut = saved["text"], saved.get("left_out", [0])[0]
        pieces = self._pieces([*texts[:cut], saved.get("middle", ""), *texts[cut:]])
        middle = pieces.pop(cut)
        shown = {**saved, "text": pieces, **({"middle": middle} if "middle" in saved else {})}
        if "opening" in saved:
            shown["opening"] = self(saved["opening"])
        if "teacher_tokens" in saved:  # they could spell it too
            rows = zip(saved["teacher_tokens"], texts, pieces, strict=False)
            shown["teacher_tokens"] = [row if old == new else [] for row, old, new in rows]
        return shown

    def _pieces(self, pieces: list[str]) -> list[str]:
        """A secret is found in the whole text, and marked in the piece where it starts."""
        text = "".join(pieces)
        spans = [match.span(1) for each in self._patterns for match in each.finditer(text)]
        if not spans:
            return pieces
        secret = {n for span in spans for n in range(*span)}
        shown = [HIDDEN * (n - 1 not in secret) if n in secret else c for n, c in enumerate(text)]
        ends = accumulate(map(len, pieces))
        return ["".join(shown[end - len(own) : end]) for own, end in zip(pieces, ends, strict=True)]
