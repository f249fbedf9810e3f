"""TOML and YAML, within limits: a small text can otherwise take minutes and gigabytes."""

import re
import tomllib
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
    if _LONG_KEY.search(text):
        raise _too_deep(where)
    try:
        return checked_nesting(tomllib.loads(text), where)
    except RecursionError:
        raise _too_deep(where) from None


def load_yaml(text: str, where: str) -> Any:
    """It is measured before it is built. Raises yaml's errors too."""
    _check_size(len(text), YAML_CHARACTERS, where)
    size, sizes, opened = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            size += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            size += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = size - start
        _check_size(size, YAML_CHARACTERS, f"{where}, with its aliases written out,")
        if len(opened) > _DEPTH:
            raise _too_deep(where)
    return checked_nesting(yaml.safe_load(text), where)


def checked_nesting(value: Any, where: str) -> Any:
    """Refuse a value that is nested too deeply, or that holds a huge number."""
    try:
        for each in containers([value], _DEPTH, dotted_keys=True):
            items = [*each, *each.values()] if isinstance(each, dict) else each
            if any(isinstance(item, int) and abs(item) > 10**_DIGITS for item in items):
                raise InputError(
                    f"{where} has a number of over {_DIGITS} digits, which is the limit."
                )
    except RecursionError:
        raise _too_deep(where) from None
    return value


def _check_size(size: int, limit: int, where: str) -> None:
    if size > limit:
        raise InputError(
            f"{where} is longer than the limit of {limit:,} characters. Keep rows and long texts "
            "in files of their own."
        )


def _too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested deeper than the limit of {_DEPTH} levels.")
