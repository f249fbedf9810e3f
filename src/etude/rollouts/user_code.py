"""Find the function or class that a key of `[env]` names."""

from typing import Any

from etude.config.catalog import ENVIRONMENTS
from etude.errors import InputError
from etude.system.plugins import is_plugin, load_isolated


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
        given = load_isolated(given)
    if not callable(given):
        raise InputError(f"{key}: {given!r:.60} is not a function or a class.")
    return given
