"""Which result answers which call."""

import json
from collections.abc import Iterable, Iterator
from itertools import count, groupby

from etude.data.chat.probes import CALL_ID, said
from etude.data.refusals import Refuse
from etude.episode import Message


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


def named(messages: Iterable[Message], reply: Message) -> Iterator[Message]:
    """Results with a name and no id, so that they pair with made-up calls in order."""
    names = (each["function"]["name"] for each in reply.get("tool_calls") or ())
    for message in messages:
        if message["role"] == "tool":
            name = next(names, "tool")
            message = said("tool", message["content"], name=message.get("name") or name)
        yield message
