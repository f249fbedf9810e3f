"""Conversations as data sets store them, turned into the messages that chat templates take."""

import json
from collections.abc import Iterator, Mapping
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
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_PART_BODIES = ("text", "value", "content", *THINKING_FIELDS)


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
    # Arrow gives every message every key, as pandas does with NaN, and templates test for presence.
    message = {k: v for k, v in turn.items() if v not in (None, []) and v == v}
    if not message.pop("role", None):
        message.pop("from", None)
    if (role := _role(turn)) not in _ROLES:
        raise InputError(f"a message has the role '{role}'; use system, user, assistant or tool.")
    if not _BODIES & turn.keys():
        raise InputError("a message has no 'content'.")
    if (given := message.pop("content", "")) in ("", {}):
        given = message.pop("value", "")
    parts = _parts(given)
    content = _text([p for p in parts if _kind(p) != "thinking"] if parts else given)
    if thinking := _text([part for part in parts if _kind(part) == "thinking"]):
        message.setdefault("reasoning_content", thinking)
    if any(map(is_masked, parts)):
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


def _parts(content: Any) -> list[Mapping[str, Any]]:
    """One part may stand without a list. Any other object is JSON to be written out."""
    if isinstance(content, Mapping) and content.get("type") and _kind(content) != "other":
        bodies = [text for key, text in content.items() if key in _PART_BODIES]
        return [content] * (len(content) == 2 and [*map(type, bodies)] == [str])
    return content if is_conversation(content) else []


def _kind(part: Mapping[str, Any]) -> str:
    kind = str(part.get("type") or "text")
    if kind.removesuffix("_text") in THINKING_FIELDS:
        return "thinking"
    return "text" if kind.endswith("text") else "other"


def content_kinds(turn: Mapping[str, Any]) -> set[str]:
    """What a stored message holds: "text", "thinking" or "other" parts, or "nan"."""
    content = turn.get("content") or turn.get("value")
    return {*map(_kind, _parts(content))} if content == content else {"nan"}


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_part_text, content))
    is_json = isinstance(content, Mapping | bool)
    return json.dumps(content, ensure_ascii=False) if is_json else str(content)


def _part_text(part: Any) -> str:
    if isinstance(part, Mapping):
        for key in ("text",) if _kind(part) == "other" or "type" not in part else _PART_BODIES:
            if isinstance(text := part.get(key), str) or (key == "thinking" and _parts(text)):
                return _text(text)
    raise InputError(
        "a message has content that is not text. Only images can be, and they need an image-text "
        "model with its processor files."
    )


def _objects(value: Any) -> list[Mapping[str, Any]]:
    items = _decoded_twice(value)
    if not isinstance(items, list) or not all(isinstance(decoded(i), Mapping) for i in items):
        raise InputError("tools and tool calls must be lists of JSON objects.")
    return [decoded(item) for item in items]


def _read_call(call: Mapping[str, Any]) -> dict[str, Any]:
    outer, function = (call, call["function"]) if "function" in call else ({}, call)
    if not isinstance(function, Mapping):
        raise InputError("a tool call's 'function' must have a 'name' and 'arguments'.")
    given = (own.get(key) for own in (function, outer) for key in _ARGUMENTS)
    # Templates write the arguments out as JSON, so JSON text would be encoded twice.
    arguments = _decoded_twice(next((each for each in given if each not in (None, "", {})), {}))
    function = {key: value for key, value in function.items() if key not in _ARGUMENTS[1:]}
    return {"type": "function", **outer, "function": {**function, "arguments": arguments}}


def doubts(call: Mapping[str, Any]) -> Iterator[str]:
    """Why a call that was read may not be as it was meant, by the kinds that `Survey` words."""
    arguments, fields = call["function"]["arguments"], {*call, *call["function"]}
    if isinstance(arguments, Mapping) and None in arguments.values():
        yield "null arguments"
    if not arguments and fields - {"id", "index", "type", "function", "name", "arguments"}:
        yield "no arguments"


def read_tools(value: Any) -> list[Mapping[str, Any]] | None:
    return (_objects(value) or None) if value else None
