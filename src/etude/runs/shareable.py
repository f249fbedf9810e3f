"""A run's settings as they may leave the machine, and the secrets that they give away."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from etude.config.catalog import METHODS, REWARDS
from etude.config.tables import RewardSettings, Settings
from etude.runs.hiding import (
    HIDDEN,
    LOGIN,
    QUERY,
    SECRET_NAME,
    SURELY_SECRET,
    Hider,
    environment_secrets,
)

__all__ = ["HIDDEN", "scrubbed", "secrets_of", "shareable"]

# Where a server is, and what etude passes on unread.
_PRIVATE = ("url", "extra_body", "options", "sandbox")
_SANDBOXES = ("bubblewrap", "none")  # as against a command
_SHORTEST_PASSWORD = 6  # to hide a shorter one wherever it occurs would garble the text
_LIKE_A_KEY = re.compile(r"(?<![\w-])(?=[\w-]*[0-9])[\w-]{8,}|[\w-]{20,}", re.ASCII)
_ONE_WORD = re.compile(r"^(?![A-Za-z_]+$)[^\s<>/=]{8,}$")  # but no plain name, tag or path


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
    likely.update(query for text in texts for query in QUERY.findall(text) if len(query) >= 8)
    return _certain(tables) | {word for word in likely if word not in shown}


def scrubbed(text: str) -> str:
    """Without the environment's keys, or the passwords and queries of URLs."""
    return str(Hider(environment_secrets())(text))


def _certain(tables: Mapping[str, Any]) -> set[str]:
    found = environment_secrets()
    for key, value in _leaves(tables):
        found.update(unquote(login.partition(":")[2]) for login in LOGIN.findall(value))
        if key == "api_key_env":
            found.add(os.environ.get(value, "").strip())
        elif SURELY_SECRET.search(key):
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
    named = SECRET_NAME.search(key) or SURELY_SECRET.search(key)
    return bool(named) or (key in _PRIVATE and value not in _SANDBOXES)


def _cleaned(value: Any, *, hide: bool, key: str = "") -> Any:
    """Tables keep their shape, whatever the user has named them."""
    if isinstance(value, dict):
        return {k: _cleaned(v, hide=hide or _private(k, v), key=k) for k, v in value.items()}
    if isinstance(value, list):
        return [_cleaned(item, hide=hide, key=key) for item in value]
    pin = type(value) is int and SURELY_SECRET.search(key)
    return HIDDEN if pin or (hide and isinstance(value, str)) else value
