"""What a chat template does with tools, and which result answers which call."""

import json
from dataclasses import dataclass
from itertools import count, groupby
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
    Renderer,
    calling,
    said,
)
from etude.data.refusals import Refuse
from etude.episode import Message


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
            return VALUE in renderer.after_question(*paired([reply]), tools=TOOLS)

        question = said("user", QUESTION)
        definitions = NAME in renderer.attempt([question], TOOLS)
        as_objects = writes(CALLING)
        as_text = not as_objects and writes(calling(json.dumps({KEYS[0]: VALUE})))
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

    @property
    def lacking(self) -> dict[str, Any]:
        """What `additions.jinja` must write in the default format. Empty if nothing."""
        calls = "text" * self.text_arguments if self.calls else "tags"
        if self.definitions and not calls:
            return {}
        missing = {"definitions": not self.definitions, "calls": calls, "results": not self.results}
        return {"tools": True, **missing, "system": self.system}


def in_call_order(messages: list[Message], origin: str, refuse: Refuse) -> list[Message]:
    """Most templates write no ids, so a model pairs results with calls by their order alone."""
    ordered: list[Message] = []
    waiting: list[Message] = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        some = [*run]
        if role == "assistant":
            waiting = [each for message in some for each in message.get("tool_calls") or ()]
        elif role == "tool":
            some, waiting = _answering(waiting, some, origin, refuse), waiting[len(some) :]
        ordered += some
    return ordered


def _answering(
    calls: list[Message], results: list[Message], origin: str, refuse: Refuse
) -> list[Message]:
    """A result answers the call with its id, else one of its tool's, else the first one left."""
    places: dict[int, int] = {}  # of each result's call
    ids, names = [c.get("id") for c in calls], [c["function"].get("name") for c in calls]
    for field, keys in (("tool_call_id", ids), ("name", names)):
        for number, result in enumerate(results):
            free = (n for n, key in enumerate(keys) if key and key == result.get(field))
            for place in () if number in places else free:
                if place not in places.values():
                    places[number] = place
                    break
    left = (place for place in count() if place not in places.values())
    found = {places[n] if n in places else next(left): result for n, result in enumerate(results)}
    for place in {*range(len(results))} - found.keys():
        refuse(
            f"{origin}: a call to {names[place]!r:.60} has no result, and the model would take a "
            "later call's for it. Add the result, or remove the call."
        )
        return results
    return [found[place] for place in range(len(results))]


def paired(messages: list[Message]) -> list[Message]:
    """Some templates find a result's call by its id, so calls get ids, and results in order."""
    ids = map(CALL_ID.format, count())
    found: list[Message] = []
    waiting: list[str] = []
    for message in messages:
        if "tool_calls" in message:
            # Through JSON, as transformers hides a value of any other type, such as a date.
            given = json.loads(json.dumps(message["tool_calls"], default=str))
            calls = [{"id": next(ids), **each} for each in given]
            waiting = waiting if found and "tool_calls" in found[-1] else []
            message, waiting = message | {"tool_calls": calls}, waiting + [c["id"] for c in calls]
        elif message["role"] == "tool" and waiting:
            message = message | {"tool_call_id": waiting.pop(0)}
        found.append(message)
    return found
