"""Conversations as data sets store them, turned into the messages that chat templates take."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from etude.episode import Message
from etude.errors import InputError

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}


def decoded(value: Any) -> Any:
    """CSV cells, and some data sets, hold lists and objects as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, Mapping) for m in value)


def read_messages(turns: list[Mapping[str, Any]]) -> list[Message]:
    return [_read_message(turn) for turn in turns]


def _read_message(turn: Mapping[str, Any]) -> Message:
    # Arrow gives every message every key, and templates test for presence.
    message = {key: value for key, value in turn.items() if value not in (None, [])}
    role = str(message.pop("role", None) or message.pop("from", "")).lower()
    if role not in _ROLES:
        raise InputError(f"a message has the role '{role}'; use system, user, assistant or tool.")
    if not {"content", "value", "tool_calls"} & turn.keys():
        raise InputError("a message has no 'content'.")
    content = _text(message.pop("content", None) or message.pop("value", ""))
    if role == "function_call":
        calls, content = decoded(content), ""
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if "tool_calls" in message:
        message["tool_calls"] = [_read_call(call) for call in _objects(message["tool_calls"])]
    return {"role": _ROLES[role], "content": content, **message}


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return json.dumps(content) if isinstance(content, Mapping) else str(content)
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
        raise InputError("a message has content that is not text, and etude trains on text only.")
    return "".join(part["text"] for part in content)


def _objects(value: Any) -> list[Mapping[str, Any]]:
    items = decoded(value)
    if not isinstance(items, list) or not all(isinstance(decoded(i), Mapping) for i in items):
        raise InputError("tools and tool calls must be lists of JSON objects.")
    return [decoded(item) for item in items]


def _read_call(call: Mapping[str, Any]) -> dict[str, Any]:
    outer, function = (call, call["function"]) if "function" in call else ({}, call)
    if not isinstance(function, Mapping):
        raise InputError("a tool call's 'function' must have a 'name' and 'arguments'.")
    # Templates write the arguments out as JSON, so JSON text would be encoded twice.
    arguments = decoded(function.get("arguments", {}))
    return {"type": "function", **outer, "function": {**function, "arguments": arguments}}


def read_tools(value: Any) -> list[Mapping[str, Any]] | None:
    return (_objects(value) or None) if value else None
