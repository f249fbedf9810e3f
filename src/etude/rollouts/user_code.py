"""Find the function or class that a key of `[env]` names, and see what it takes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from etude.config.catalog import ENVIRONMENTS
from etude.errors import InputError
from etude.system.plugins import is_plugin, load_apart


def user_object(key: str, given: Any) -> Any:
    if isinstance(given, str):
        built_in = ENVIRONMENTS.get(key.split(".")[1], {})
        if given in built_in:
            return built_in[given].load()
        if not is_plugin(given):
            known = f" Built in: {', '.join(built_in)}." * bool(built_in)
            raise InputError(
                f"{key}: there is no '{given}'. Name your own as 'my_file.py:name'.{known}"
            )
        given = load_apart(given)[0]
    if not callable(given):
        raise InputError(f"{key}: {given!r:.60} is not a function or a class.")
    return given


def keywords(function: Callable[..., Any]) -> tuple[dict[str, bool], bool]:
    """Its named parameters, each with whether it is required, and whether it takes any other."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return {p.name: p.default is p.empty for p in named}, takes_any


def taken(function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    named, takes_any = keywords(function)
    return {name: value for name, value in values.items() if takes_any or name in named}
