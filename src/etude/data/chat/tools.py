"""What a chat template does with tools, and which result answers which call."""

import json
from itertools import count, groupby
from typing import Any

from etude.data.chat import probes
from etude.data.chat.probes import Renderer, calling, said
from etude.data.refusals import Refuse
from etude.episode import Message


def tool_additions(renderer: Renderer) -> dict[str, Any]:
    """What `additions.jinja` must write because the template cannot. Empty if nothing."""

    def writes(reply: Message) -> bool:
        return probes.VALUE in renderer.after_question(*paired([reply]), tools=probes.TOOLS)

    shows_tools = probes.NAME in renderer.attempt([said("user", probes.QUESTION)], probes.TOOLS)
    as_objects = writes(probes.CALLING)
    as_text = not as_objects and writes(calling(json.dumps({probes.KEYS[0]: probes.VALUE})))
    if shows_tools and not as_text:
        return {}
    # A model whose template shows tools has a way of its own to call them, written or not.
    has_calls = shows_tools or as_objects or as_text
    two_results = renderer.after_question(probes.ANSWERING, probes.RESULT, probes.RESULT)
    return {
        "tools": True,
        "definitions": not shows_tools,
        "calls": "text" * as_text if has_calls else "tags",
        "results": not has_calls and two_results.count(probes.LATER) != 2,
        "system": _default_system(renderer),
    }


def _default_system(renderer: Renderer) -> str | None:
    """The system text that the template writes if given none. None if it has no system role."""
    system, question = said("system", probes.LATER), said("user", probes.QUESTION)
    before, found, after = renderer.attempt([system, question]).partition(probes.LATER)
    if not found:
        return None
    bare = renderer.attempt([question])
    framed = bare.startswith(before) and bare.endswith(after)
    return bare[len(before) : len(bare) - len(after)] if framed else ""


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
    answers: dict[int, Message] = {}  # by the call's place
    left = [*results]
    ids, names = [c.get("id") for c in calls], [c["function"].get("name") for c in calls]
    for field, keys in (("tool_call_id", ids), ("name", names)):
        for place, key in enumerate(keys):
            matches = [result for result in left if key and result.get(field) == key]
            if matches and place not in answers:
                answers[place] = matches[0]
                left.remove(matches[0])
    unanswered = [place for place in range(len(results)) if place not in answers]
    if len(unanswered) > len(left):
        refuse(
            f"{origin}: a call to {names[unanswered[len(left)]]!r:.60} has no result, and the "
            "model would take a later call's for it. Add the result, or remove the call."
        )
        return results
    return [answers.get(place) or left.pop(0) for place in range(len(results))]


def paired(messages: list[Message]) -> list[Message]:
    """Some templates find a result's call by its id, so calls get ids, and results in order."""
    ids = map(probes.CALL_ID.format, count())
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
