"""Find a run's secrets, and put `<hidden>` in their place in whatever may leave the machine."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any
from urllib.parse import quote, unquote

from etude.config.catalog import METHODS, REWARDS
from etude.config.tables import RewardSettings, Settings

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(r"(?:^|[_-])(?:(?:api)?key|token|secret|password|passwd)$", re.IGNORECASE)
# Unlike `answer_key` or `stop_token`, whose values are ordinary words of the samples.
_SURELY_SECRET = re.compile(
    r"(?:(?:api|access|auth|secret|private|hf)[_-]?(?:key|token)|^token|secret|password|passwd"
    r"|authorization)$",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 8  # a variable such as USE_TOKEN=1 holds none
_PLAIN_NAME = re.compile(r"[a-z_]{,15}")  # as in PROMPT_KEY=question

# In each pattern, the group is the secret.
_LOGIN = re.compile(r"://([^/\s]*|[\w.-]+:(?![0-9]+/)[^\s@]*)@")
_QUERY = re.compile(r"://[^\s?]*\?(\S+)")
# Some libraries' errors quote a URL without its scheme and host, or quote a request's headers.
_PARAMETER = re.compile(
    r"""[?&#][\w-]*(?:key|token|secret|password|passwd|sig|signature|auth)=([^\s&"'<>]+)""",
    re.IGNORECASE,
)
_BEARER = re.compile(r"\bBearer ((?=\S*[0-9_-])[\w.~+/=-]{8,})")
CREDENTIALS = (_LOGIN, _PARAMETER, _BEARER)

# Where a server is, and what etude passes on unread.
_PRIVATE = ("url", "extra_body", "options", "sandbox", "mcp", "headers", "env")
_SANDBOXES = ("bubblewrap", "none")  # as against a command
_SHORTEST_PASSWORD = 6  # to hide a shorter one wherever it occurs would garble the text
_LIKE_A_KEY = re.compile(r"(?<![\w-])(?=[\w-]*[0-9])[\w-]{8,}|[\w-]{20,}", re.ASCII)
_ONE_WORD = re.compile(r"^(?![A-Za-z_]+$)[^\s<>/=]{8,}$")  # but no plain name, tag or path


def environment_secrets() -> set[str]:
    named = (
        (name, value.strip()) for name, value in os.environ.items() if _SECRET_NAME.search(name)
    )
    return {
        value
        for name, value in named
        if len(value) >= _SHORTEST_SECRET
        and (_SURELY_SECRET.search(name) or not _PLAIN_NAME.fullmatch(value))
    }


class Hider:
    def __init__(
        self, known: Iterable[str], patterns: Sequence[re.Pattern[str]] = (*CREDENTIALS, _QUERY)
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
        shown |= {key: self(saved[key]) for key in ("opening", "turns") if key in saved}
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


def shareable(tables: Mapping[str, Any]) -> dict[str, Any]:
    """A name cannot be trusted to mark a secret, so text that etude has no key for is hidden."""
    own = {*Settings.model_fields, *METHODS}
    shown = {key: _cleaned(value, hide=key not in own) for key, value in tables.items()}
    for entry in shown.get("rewards", ()):
        if entry.get("function", entry.get("name")) not in REWARDS:
            for option in entry.keys() - RewardSettings.model_fields.keys():
                entry[option] = _cleaned(entry[option], hide=True)
    return dict(Hider(_certain(tables))(shown))


def secrets_of(tables: Mapping[str, Any], *, words: bool = True) -> set[str]:
    """What to hide wherever a run quotes it: of all that its settings hide, what may be a key.

    `words` takes in values such as `step-by-step`, which a model may well write by chance.
    """
    shown = "\n".join(value for _, value in _leaves(shareable(tables)))
    patterns = [_LIKE_A_KEY, *[_ONE_WORD] * words]
    texts = [value for _, value in _leaves(tables)]
    likely = {word for text in texts for each in patterns for word in each.findall(text)}
    likely.update(query for text in texts for query in _QUERY.findall(text) if len(query) >= 8)
    return _certain(tables) | {word for word in likely if word not in shown}


def _certain(tables: Mapping[str, Any]) -> set[str]:
    found = environment_secrets()
    for key, value in _leaves(tables):
        found.update(unquote(login.partition(":")[2]) for login in _LOGIN.findall(value))
        if key == "api_key_env":
            found.add(os.environ.get(value, "").strip())
        elif _SURELY_SECRET.search(key):
            found.add(value.strip().removeprefix("Bearer "))
    long = [secret for secret in found if len(secret) >= _SHORTEST_PASSWORD]
    return {*long, *(quote(secret, safe="", errors="replace") for secret in long)}


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text and whole number, with the key that it is under."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, key)
    elif isinstance(value, str | int):
        yield key, str(value)


def _private(key: str, value: Any) -> bool:
    named = _SECRET_NAME.search(key) or _SURELY_SECRET.search(key)
    return bool(named) or (key in _PRIVATE and value not in _SANDBOXES)


def _cleaned(value: Any, *, hide: bool, key: str = "") -> Any:
    """Tables keep their shape, whatever the user has named them."""
    if isinstance(value, dict):
        return {k: _cleaned(v, hide=hide or _private(k, v), key=k) for k, v in value.items()}
    if isinstance(value, list):
        return [_cleaned(item, hide=hide, key=key) for item in value]
    pin = type(value) is int and _SURELY_SECRET.search(key)
    return HIDDEN if pin or (hide and isinstance(value, str)) else value
