"""Conversations as data sets store them, turned into the messages that chat templates take."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from etude.data.leniency import refuse
from etude.data.read.content import THINKING_FIELDS as THINKING_FIELDS
from etude.data.read.content import kind_of, part_text, parts_of, text_of
from etude.data.read.literals import python_literal
from etude.data.read.masks import is_masked, weights
from etude.episode import Message
from etude.errors import InputError

MAX_NESTING = 64
_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "tool_response": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_PLAIN = ("system", "user", "assistant")
_BODIES = {"content", "value", "tool_calls", "function_call"}
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_ABOUT_A_CALL = {"id", "call_id", "index", "type", "status", "function", "name"}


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
    return value if isinstance(inner := decoded(inner), str) else within_depth(inner)


def within_depth(value: Any) -> Any:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING + 1):
        children = (c for v in level for c in (v.values() if isinstance(v, dict) else v))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return value
    raise InputError(f"the row is nested too deeply; the limit is {MAX_NESTING} levels.")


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


def read_messages(turns: Iterable[Mapping[str, Any]]) -> list[Message]:
    """Calls that follow a message of the assistant's are part of its turn."""
    messages: list[Message] = []
    for message in (message for turn in turns for message in _read_turn(turn)):
        if "tool_calls" in message and messages and messages[-1]["role"] == "assistant":
            message = _one_turn(messages.pop(), message)
        messages.append(message)
    return messages


def _one_turn(first: Message, second: Message) -> Message:
    turn = first | second | {"tool_calls": first.get("tool_calls", []) + second["tool_calls"]}
    for key in turn.keys() & {"content", *THINKING_FIELDS}:
        turn[key] = "\n\n".join(str(own[key]) for own in (first, second) if own.get(key))
    return turn | {"weight": 0} if is_masked(first) and not is_masked(turn) else turn


def _role(turn: Mapping[str, Any]) -> str:
    return str(turn.get("role") or turn.get("from") or "").lower()


def role_of(turn: Mapping[str, Any]) -> str:
    if (role := _role(turn)) not in _ROLES:
        raise InputError(f"a message has the role '{role}'; use system, user, assistant or tool.")
    return _ROLES[role]


def _content(turn: Mapping[str, Any]) -> Any:
    """Arrow gives every message every key, as pandas does with NaN."""
    given = [own for own in map(turn.get, ("content", "value")) if own is not None and own == own]
    found = next((own for own in given if own not in ("", [], {})), None)
    if found is None and given and role_of(turn) == "tool":
        return given[0]  # an empty list is a result too
    return "" if found is None else found


def parts_in(turn: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if isinstance(turn.get("content"), str) and turn["content"]:
        return []
    return parts_of(_content(turn), of_tool=role_of(turn) == "tool")


def _read_turn(turn: Mapping[str, Any]) -> Iterator[Message]:
    """A stored message, after any results that it holds as parts."""
    if len(turn) == 2 and turn.get("role") in _PLAIN and isinstance(turn.get("content"), str):
        yield {"role": turn["role"], "content": turn["content"]}  # most are so, and this is quick
        return
    role, parts, given = role_of(turn), parts_in(turn), _content(turn)
    if not _BODIES & turn.keys():
        raise InputError("a message has no 'content'.")
    # Templates test whether a field is present.
    message = {k: v for k, v in turn.items() if v not in (None, []) and v == v and k != "content"}
    if not message.pop("role", None):
        message.pop("from", None)
    if message.get("value") in (given, ""):
        del message["value"]
    texts: list[str] = []
    thoughts: list[str] = []
    calls = []
    for part in parts:
        if (kind := kind_of(part)) == "result" and role == "user":
            yield _result(part)
        elif kind == "call" and role == "assistant":
            calls.append(_call_in(part))
        else:
            (thoughts if kind == "thinking" else texts).append(part_text(part))
    if parts and not (texts or thoughts or calls):
        return
    content = "".join(texts) if parts else text_of(given, of_tool=role == "tool")
    if thinking := "".join(thoughts):
        message.setdefault("reasoning_content", thinking)
    if any(map(is_masked, parts)):
        message["weight"] = 0  # a reply is trained whole or not at all
    elif any({*weights(part).values()} - {1} for part in parts):
        refuse("a part of a message has a weight, which only a whole reply takes. Move it there.")
    if _role(turn) in ("function_call", "tool_call") and content:
        written, content = _decoded_twice(content), ""
        calls += written if isinstance(written, list) else [written]
    call = _decoded_twice(message.get("function_call"))
    if isinstance(call, Mapping) and "tool_calls" not in message:
        del message["function_call"]
        calls += [call] * bool(call.get("name"))
    if calls := _objects(message.pop("tool_calls", [])) + _objects(calls):
        message["tool_calls"] = [*map(_read_call, calls)]
    yield {"role": role, "content": content, **message}


def _call_in(part: Mapping[str, Any]) -> Any:
    fields = {key: value for key, value in part.items() if value is not None and key != "type"}
    if "name" in fields:
        named = {"id": fields.pop("id")} if "id" in fields else {}
        return named | {"function": fields}
    held = (fields[key] for key in ("value", "text", part["type"]) if key in fields)
    return _decoded_twice(next(held, fields))


def _result(part: Mapping[str, Any]) -> Message:
    call = part.get("tool_use_id") or part.get("tool_call_id")
    result = {"content": part.get("text"), **part, "role": "tool"}
    content = text_of(_content(result), of_tool=True)
    return {"role": "tool", "content": content} | ({"tool_call_id": call} if call else {})


def content_kinds(turn: Mapping[str, Any]) -> set[str | None]:
    """The kinds of a stored message's parts, or "nan"."""
    content = turn.get("content") or turn.get("value")
    return {*map(kind_of, parts_in(turn))} if content == content else {"nan"}


def continued(prompt: Sequence[Message], reply: Sequence[Message]) -> list[Message] | None:
    """One conversation from a prompt and a reply that may repeat its last turns, or all of it.

    None if the two ask different things. The messages may be as they were stored.
    """
    own, others = (int(role_of(turns[0]) == "system") for turns in (prompt, reply))
    if own and others and gist(prompt[0]) != gist(reply[0]):
        return None
    system, before, after = reply[:others] or prompt[:own], prompt[own:], reply[others:]
    known, repeated = [*map(gist, before)], [*map(gist, after)]
    for asked in (known, known[: question_end(before)]):  # the prompt may end with another reply
        for start in range(len(asked)):
            if asked[start:] == repeated[: len(asked) - start]:
                return [*system, *before[:start], *after]
    return None if before and role_of(before[-1]) == "user" else [*system, *before, *after]


def gist(turn: Message) -> tuple[str, str]:
    """A stored message's role and words, by which to compare it with another."""
    texts = [part_text(part) for part in parts_in(turn) if kind_of(part) == "text"]
    text = "".join(texts) if parts_in(turn) else str(_content(turn))
    return role_of(turn), " ".join(text.split())


def question_end(turns: Sequence[Message]) -> int:
    """The number of messages up to and with the user's last, which tools' results are not."""
    asking = (
        number
        for number, turn in enumerate(turns, 1)
        if role_of(turn) == "user" and "result" not in content_kinds(turn)
    )
    return max(asking, default=0)


def _objects(value: Any) -> list[Mapping[str, Any]]:
    items = _decoded_twice(value)
    if not isinstance(items, list) or not all(isinstance(decoded(i), Mapping) for i in items):
        raise InputError("tools and tool calls must be lists of JSON objects.")
    return [decoded(item) for item in items]


def _read_call(call: Mapping[str, Any]) -> dict[str, Any]:
    outer, function = (call, call["function"]) if "function" in call else ({}, call)
    if not isinstance(function, Mapping):
        raise InputError("a tool call's 'function' must have a 'name' and 'arguments'.")
    if (fields := {*function, *outer} - _ABOUT_A_CALL) and fields.isdisjoint(_ARGUMENTS):
        refuse(
            f"a tool call has the field '{min(fields)}', and no 'arguments'. Put the call's "
            "arguments in an object of that name."
        )
    given = (own.get(key) for own in (function, outer) for key in _ARGUMENTS)
    # Templates write the arguments out as JSON, so JSON text would be encoded twice.
    arguments = _decoded_twice(next((each for each in given if each not in (None, "", {})), {}))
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
