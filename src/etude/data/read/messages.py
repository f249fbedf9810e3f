"""Conversations as data sets store them, turned into the messages that chat templates take."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from etude.data.read.literals import python_literal
from etude.data.read.masks import is_masked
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
_BODIES = {"content", "value", "tool_calls", "function_call"}
THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def decoded(value: Any) -> Any:
    """CSV cells, and some data sets, hold lists and objects as text: JSON's, or Python's."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        return python_literal(value)
    return value


def _decoded_twice(value: Any) -> Any:
    """JSON text is often encoded once more by whatever saved it."""
    inner = value
    with suppress(ValueError):
        while isinstance(inner, str) and inner.lstrip().startswith('"'):
            inner = json.loads(inner)
    return value if isinstance(inner := decoded(inner), str) else inner


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, Mapping) for m in value)


def holds_messages(value: Any) -> bool:
    """Text may be about any list of objects, so it must show that it is a conversation."""
    turns = decoded(value)
    if not is_conversation(turns) or turns is value:
        return is_conversation(turns)
    if all(_role(turn) in _ROLES and _BODIES & turn.keys() for turn in turns):
        return True
    with suppress(ValueError):  # in JSON, a faulty conversation is refused and not taken for text
        return bool({"role", "from"} & json.loads(value)[0].keys())
    return False


def in_python_notation(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip("[{ \t\r\n").startswith("'")


def says_nothing(reply: Message) -> bool:
    return not any(reply.get(key) for key in ("content", "tool_calls", *THINKING_FIELDS))


def read_history(value: Any) -> list[Message] | None:
    """Alpaca's earlier turns: pairs of a prompt and its reply, or messages. None if neither."""
    turns = decoded(value)
    if not isinstance(turns, list):
        return None
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in turns):
        roles = ("user", "assistant")
        turns = [{"role": r, "content": pair[n]} for pair in turns for n, r in enumerate(roles)]
    with suppress(InputError):
        if all(isinstance(turn, Mapping) for turn in turns):
            return read_messages(turns)
    return None


def read_messages(turns: list[Mapping[str, Any]]) -> list[Message]:
    return [_read_message(turn) for turn in turns]


def _role(turn: Mapping[str, Any]) -> str:
    return str(turn.get("role") or turn.get("from") or "").lower()


def _read_message(turn: Mapping[str, Any]) -> Message:
    # Arrow gives every message every key, and templates test for presence.
    message = {key: value for key, value in turn.items() if value not in (None, [])}
    if not message.pop("role", None):
        message.pop("from", None)
    if (role := _role(turn)) not in _ROLES:
        raise InputError(f"a message has the role '{role}'; use system, user, assistant or tool.")
    if not _BODIES & turn.keys():
        raise InputError("a message has no 'content'.")
    if (given := message.pop("content", "")) in ("", {}):
        given = message.pop("value", "")
    content = _text(given)
    if isinstance(given, list) and any(isinstance(p, Mapping) and is_masked(p) for p in given):
        message["weight"] = 0  # a reply is trained whole or not at all
    if role == "function_call":
        calls, content = _decoded_twice(content), ""
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    call = _decoded_twice(message.get("function_call"))
    if isinstance(call, Mapping) and "tool_calls" not in message:
        del message["function_call"]
        if call.get("name"):
            message["tool_calls"] = [call]
    if "tool_calls" in message:
        message["tool_calls"] = [_read_call(call) for call in _objects(message["tool_calls"])]
    return {"role": _ROLES[role], "content": content, **message}


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_part_text, content))
    return json.dumps(content) if isinstance(content, Mapping | bool) else str(content)


def _part_text(part: Any) -> str:
    if isinstance(part, Mapping):
        for key in ("text", "value", "content") if part.get("type") == "text" else ("text",):
            if isinstance(text := part.get(key), str):
                return text
    raise InputError("a message has content that is not text, and etude trains on text only.")


def _objects(value: Any) -> list[Mapping[str, Any]]:
    items = _decoded_twice(value)
    if not isinstance(items, list) or not all(isinstance(decoded(i), Mapping) for i in items):
        raise InputError("tools and tool calls must be lists of JSON objects.")
    return [decoded(item) for item in items]


def _read_call(call: Mapping[str, Any]) -> dict[str, Any]:
    outer, function = (call, call["function"]) if "function" in call else ({}, call)
    if not isinstance(function, Mapping):
        raise InputError("a tool call's 'function' must have a 'name' and 'arguments'.")
    # Templates write the arguments out as JSON, so JSON text would be encoded twice.
    arguments = _decoded_twice(function.get("arguments", {}))
    return {"type": "function", **outer, "function": {**function, "arguments": arguments}}


def read_tools(value: Any) -> list[Mapping[str, Any]] | None:
    return (_objects(value) or None) if value else None
