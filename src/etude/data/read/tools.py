"""Tools' definitions and calls as data sets store them, in the form that chat templates take."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from etude.data.read.cells import decoded, within_depth
from etude.data.refusals import Refuse
from etude.errors import InputError

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_METADATA = {"id", "call_id", "index", "type", "status", "function", "name"}


def fully_decoded(value: Any) -> Any:
    """As `decoded`, for JSON text that may have been encoded again by whatever saved it."""
    inner = value
    with suppress(ValueError):
        while isinstance(inner, str) and inner.lstrip().startswith('"'):
            inner = json.loads(inner)
    return value if isinstance(inner := decoded(inner), str) else within_depth(inner)


def _objects(value: Any) -> list[Mapping[str, Any]]:
    items = fully_decoded(value)
    if not isinstance(items, list) or not all(isinstance(decoded(i), Mapping) for i in items):
        raise InputError("tools and tool calls must be lists of JSON objects.")
    return [decoded(item) for item in items]


def call_in_part(part: Mapping[str, Any]) -> Any:
    """The call that a part of a message's content is, or holds."""
    fields = {key: value for key, value in part.items() if value is not None and key != "type"}
    if "name" in fields:
        named = {"id": fields.pop("id")} if "id" in fields else {}
        return named | {"function": fields}
    held = (fields[key] for key in ("value", "text", part["type"]) if key in fields)
    return fully_decoded(next(held, fields))


def read_calls(value: Any, refuse: Refuse) -> list[dict[str, Any]]:
    return [_read_call(call, refuse) for call in _objects(value)]


def _read_call(call: Mapping[str, Any], refuse: Refuse) -> dict[str, Any]:
    outer, function = (call, call["function"]) if "function" in call else ({}, call)
    if not isinstance(function, Mapping):
        raise InputError("a tool call's 'function' must have a 'name' and 'arguments'.")
    if (fields := {*function, *outer} - _CALL_METADATA) and fields.isdisjoint(_ARGUMENTS):
        refuse(
            f"a tool call has the field '{min(fields)}', and no 'arguments'. Put the call's "
            "arguments in an object of that name."
        )
    given = (place.get(key) for place in (function, outer) for key in _ARGUMENTS)
    # Templates write the arguments out as JSON, so JSON text would be encoded twice.
    arguments = fully_decoded(next((each for each in given if each not in (None, "", {})), {}))
    function = {key: value for key, value in function.items() if key not in _ARGUMENTS[1:]}
    return {"type": "function", **outer, "function": {**function, "arguments": arguments}}


def read_tools(value: Any) -> list[Mapping[str, Any]] | None:
    return ([*map(_read_tool, _objects(value))] or None) if value else None


def _read_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates take a function's schema inside a wrapper, which many data sets leave out."""
    if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    renamed = dict.fromkeys(("input_schema", "inputSchema"), "parameters")
    function = {renamed.get(key, key): value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}
