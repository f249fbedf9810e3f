"""What else is hidden in whatever may leave the machine: the page, the card and trackers.

That is servers' addresses, and the options that etude passes on unread.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from etude.config.catalog import METHODS, REWARDS
from etude.config.section import leaves
from etude.config.tables import RewardSettings, Settings
from etude.config.variables import option_name
from etude.hiding import (
    HIDDEN,
    POSSIBLE_NAME,
    SECRET_NAME,
    SHORTEST,
    Secret,
    credentials,
    hide,
    hide_pieces,
    is_secret,
    spellings,
)

QUERY = re.compile(r"://[^\s?]*\?(\S+)")
_URL = re.compile(r"(\w+://)(?:[^/\s]*@)?(([^/\s:?#]+)[^/\s?#]*)([^\s?#]*)")

# Where a server is, and what etude passes on unread.
_PRIVATE = ("url", "extra_body", "options", "sandbox", "mcp", "headers", "env")
_SANDBOXES = ("bubblewrap", "none")  # as against a command
_LIKE_A_KEY = re.compile(r"(?<![\w-])(?=[\w-]*[0-9])[\w-]{8,}|[\w-]{20,}", re.ASCII)
_ONE_WORD = re.compile(r"^(?![A-Za-z_]+$)[^\s<>/=$]{8,}$")  # but no plain name, tag or path


def hide_tokens(
    saved: Mapping[str, Any], also: Iterable[Secret] = (), *, data: bool = False
) -> dict[str, Any]:
    """`hide` for a sample's `per_token`, where a secret is spread over tokens and a `middle`."""
    texts, cut = saved["text"], saved.get("left_out", [0])[0]
    pieces = hide_pieces([*texts[:cut], saved.get("middle", ""), *texts[cut:]], also, data=data)
    middle = pieces.pop(cut)
    shown = {**saved, "text": pieces, **({"middle": middle} if "middle" in saved else {})}
    shown |= {k: hide(saved[k], also, data=data) for k in ("opening", "turns") if k in saved}
    if "teacher_tokens" in saved:  # they could spell it too
        rows = zip(saved["teacher_tokens"], texts, pieces, strict=False)
        shown["teacher_tokens"] = [row if old == new else [] for row, old, new in rows]
    return shown


def shareable(tables: Mapping[str, Any]) -> dict[str, Any]:
    """A name cannot be trusted to mark a secret, so text that etude has no key for is hidden."""
    own = {*Settings.model_fields, *METHODS}
    shown = {key: _cleaned(value, hidden=key not in own) for key, value in tables.items()}
    for entry in shown.get("rewards", ()):
        if entry.get("function", entry.get("name")) not in REWARDS:
            for option in entry.keys() - RewardSettings.model_fields.keys():
                entry[option] = _cleaned(entry[option], hidden=True)
    return dict(hide(shown, [QUERY, *_certain(tables)]))


def secrets_of(*configs: Mapping[str, Any], words: bool = True) -> set[Secret]:
    """For `hide`: of all that the settings of some runs hide, what may be a key or an address.

    `words` takes in URLs' queries, and values such as `step-by-step`, which a model may well write
    by chance.
    """
    found: set[Secret] = {QUERY} if words else set()
    patterns = [_LIKE_A_KEY, *[_ONE_WORD] * words]
    for tables in configs:
        shown = "\n".join(text for _, text in _texts(shareable(tables)))
        texts = [text for _, text in _texts(tables)]
        likely = {word for text in texts for each in patterns for word in each.findall(text)}
        likely.update(query for text in texts for query in QUERY.findall(text) if len(query) >= 8)
        likely.update(address for text in texts for address in _addresses(text))
        found |= _certain(tables) | {word for word in likely if word not in shown}
    return found


def _addresses(text: str) -> Iterator[str]:
    """A message may name the host alone, or another route of the same server."""
    for scheme, server, host, path in _URL.findall(text):
        parts = re.findall("/[^/]+", path)
        for start in {server, server.lower()}:
            yield from accumulate(parts, initial=scheme + start)
        yield from (name.lower() for name in (server, host) if not name.isalpha())


def _certain(tables: Mapping[str, Any]) -> set[str]:
    """A stored run's keys: earlier releases kept them in its config."""
    found: set[str] = set()
    for name, text in _texts(tables):
        found.update(credentials(text))
        if name == "api_key_env":
            found.add(os.environ.get(text, "").strip())
        elif is_secret(name, text):
            found.add(text.strip().removeprefix("Bearer "))
    return {each for secret in found if len(secret) >= SHORTEST for each in spellings(secret)}


def _texts(tables: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each text and whole number, with the name that it is under."""
    for key, value in leaves(dict(tables)):
        if isinstance(value, str | int):
            yield option_name(key), str(value)


def _private(key: str, value: Any) -> bool:
    named = POSSIBLE_NAME.search(key) or SECRET_NAME.search(key)
    return bool(named) or (key in _PRIVATE and value not in _SANDBOXES)


def _cleaned(value: Any, *, hidden: bool, key: str = "") -> Any:
    """Tables keep their shape, whatever the user has named them."""
    if isinstance(value, dict):
        return {k: _cleaned(v, hidden=hidden or _private(k, v), key=k) for k, v in value.items()}
    if isinstance(value, list):
        return [_cleaned(item, hidden=hidden, key=key) for item in value]
    pin = type(value) is int and SECRET_NAME.search(key)
    return HIDDEN if pin or (hidden and isinstance(value, str)) else value
