"""TOML and YAML, within limits: a small text can otherwise take minutes and gigabytes."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import yaml

from etude.errors import InputError
from etude.system.nesting import containers

TOML_CHARACTERS, YAML_CHARACTERS = 10_000_000, 1_000_000
_DEPTH = 100
_DIGITS = 100
# tomllib's work grows with the square of a dotted key's parts.
_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*){{{_DEPTH}}}[.=\]]"""
)


def load_toml(text: str, where: str) -> Any:
    """`where` names the text in a refusal. Raises tomllib's errors too."""
    _check_size(len(text), TOML_CHARACTERS, where)
    with _depth_explained(where):
        if _LONG_KEY.search(text):
            raise RecursionError
        return checked_nesting(tomllib.loads(text), where)


def load_yaml(text: str, where: str) -> Any:
    """It is measured before it is built. Raises yaml's errors too."""

    @cache  # an alias is the very node that it names
    def size(node: Any) -> int:
        parts = getattr(node, "value", node) or ""  # a text, some nodes, or pairs of them
        return 1 + (len(parts) if isinstance(parts, str) else sum(map(size, parts)))

    _check_size(len(text), YAML_CHARACTERS, where)
    with _depth_explained(where):
        written_out = size(yaml.compose(text, yaml.SafeLoader))
        _check_size(written_out, YAML_CHARACTERS, f"{where}, with its aliases written out,")
        return checked_nesting(yaml.safe_load(text), where)


def checked_nesting(value: Any, where: str) -> Any:
    """Refuse a value that is nested too deeply, or that holds a huge number."""
    with _depth_explained(where):
        levels = [*containers([value], _DEPTH, dotted_keys=True)]
    for level in levels:
        items = [*level, *level.values()] if isinstance(level, dict) else level
        if any(isinstance(item, int) and abs(item) > 10**_DIGITS for item in items):
            raise InputError(f"{where} has a number of over {_DIGITS} digits, which is the limit.")
    return value


def _check_size(size: int, limit: int, where: str) -> None:
    if size > limit:
        raise InputError(
            f"{where} is longer than the limit of {limit:,} characters. Keep rows and long texts "
            "in files of their own."
        )


@contextmanager
def _depth_explained(where: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise InputError(f"{where} is nested deeper than the limit of {_DEPTH} levels.") from None
