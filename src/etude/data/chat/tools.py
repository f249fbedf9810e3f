"""What a chat template does with tools, and the default format for what it leaves out."""

import json
from dataclasses import dataclass
from itertools import count
from typing import Any

from etude.data.chat.probes import (
    ANSWERING,
    CALL_ID,
    CALLING,
    KEYS,
    LATER,
    NAME,
    QUESTION,
    RESULT,
    TOOLS,
    VALUE,
    Conversation,
    Renderer,
    Tools,
    call,
    calling,
    said,
)
from etude.episode import Message

_CALL = "<tool_call>{}</tool_call>"
_RESULT = "<tool_response>{}</tool_response>"
_HOW = "To call one, write " + _CALL.format('{"name": ..., "arguments": {...}}')


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


@dataclass(frozen=True)
class ToolSupport:
    definitions: bool  # the template shows them
    calls: bool  # they are left to the template
    text_arguments: bool  # it takes arguments only as JSON text
    results: bool  # they are left to the template
    system: str | None  # its default system text; None if it has no system role

    @classmethod
    def find(cls, renderer: Renderer) -> "ToolSupport":
        def writes(reply: Message) -> bool:
            return VALUE in renderer.after_question(*_paired([reply]), tools=TOOLS)

        question = said("user", QUESTION)
        definitions = NAME in renderer.attempt([question], TOOLS)
        as_objects = writes(CALLING)
        as_text = not as_objects and writes(calling(_json({KEYS[0]: VALUE})))
        # A model whose template shows tools has a way of its own to call them, written or not.
        calls = definitions or as_objects or as_text
        results = calls or renderer.after_question(ANSWERING, RESULT, RESULT).count(LATER) == 2
        before, found, after = renderer.attempt([said("system", LATER), question]).partition(LATER)
        bare = renderer.attempt([question])
        framed = bare.startswith(before) and bare.endswith(after)
        system = bare[len(before) : len(bare) - len(after)] if framed else ""
        return cls(definitions, calls, as_text, results, system if found else None)

    def note(self, name: str) -> str | None:
        if self.definitions:
            return None
        place = "first user" if self.system is None else "system"
        return (
            f"The chat template of {name} does not show tools, so etude's default format lists "
            f"them in the {place} message"
            + ("." if self.calls else ", and calls are JSON in <tool_call> tags.")
        )

    def adapt(self, messages: list[Message], tools: Tools) -> Conversation:
        """The conversation in a form of which the template loses nothing."""
        messages = [*map(self._with_calls, _paired(messages) if self.calls else messages)]
        if not self.results:
            messages = _results_as_user_text(messages)
        if self.definitions or not tools:
            return messages, tools
        lines = ["Tools:", *(_json(tool.get("function", tool)) for tool in tools)]
        listed = "\n".join(lines if self.calls else [*lines, _HOW])
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{listed}"}, *rest], None
        if self.system is None:
            return [first | {"content": f"{listed}\n\n{first['content']}"}, *rest], None
        return [said("system", f"{self.system}\n\n{listed}".lstrip()), *messages], None

    def _with_calls(self, message: Message) -> Message:
        if "tool_calls" not in message or (self.calls and not self.text_arguments):
            return message
        rest = dict(message)
        calls = rest.pop("tool_calls")
        parts = [(c["function"].get("name"), c["function"].get("arguments", {})) for c in calls]
        if self.calls:
            texts = [call(name, _json(arguments)) for name, arguments in parts]
            return rest | {"tool_calls": [c | t for c, t in zip(calls, texts, strict=True)]}
        lines = [_CALL.format(_json(call(*part)["function"])) for part in parts]
        return rest | {"content": "\n".join(filter(None, [rest["content"], *lines]))}


def _paired(messages: list[Message]) -> list[Message]:
    """Some templates find a result's call by its id, so calls get ids, and results in order."""
    ids = map(CALL_ID.format, count())
    paired, waiting = [], []
    for message in messages:
        if "tool_calls" in message:
            calls = [{"id": next(ids), **each} for each in message["tool_calls"]]
            message, waiting = message | {"tool_calls": calls}, [each["id"] for each in calls]
        elif message["role"] == "tool" and waiting:
            message = {"tool_call_id": waiting.pop(0), **message}
        paired.append(message)
    return paired


def _results_as_user_text(messages: list[Message]) -> list[Message]:
    """Joined into one message, as such templates insist that the roles take turns."""
    joined: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            message = said("user", _RESULT.format(message["content"]))
        if joined and joined[-1]["role"] == message["role"] == "user":
            message = said("user", f"{joined.pop()['content']}\n{message['content']}")
        joined.append(message)
    return joined
