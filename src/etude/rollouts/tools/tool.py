"""A tool: what the model is told of it, and the function behind it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from etude.errors import InputError, first_line


@dataclass
class Tool:
    schema: dict[str, Any]  # in OpenAI's form, which chat templates take
    function: Callable[..., Any]  # sync or async, called with the arguments as keywords
    limits_itself: bool = False  # whether it times its calls itself, leaving out any queueing
    needs_main_thread: bool = False  # set once a call has tried to handle a signal

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])

    @classmethod
    def of(cls, key: str, function: Any) -> "Tool":
        """`key` is the setting that names the function."""
        try:
            return cls(get_json_schema(function), function)
        except Exception as error:
            name = getattr(function, "__qualname__", f"{function!r:.60}")
            raise InputError(
                f"{key}: {name} cannot be described to the model. A tool needs a type hint for "
                "each argument, and a docstring with a line for each under 'Args:'. "
                f"({first_line(error)})"
            ) from error


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    found: dict[str, Tool] = {}
    for tool in tools:
        if found.setdefault(tool.name, tool) is not tool:
            raise InputError(f"env: two tools are named '{tool.name}'. Rename or remove one.")
    return found
