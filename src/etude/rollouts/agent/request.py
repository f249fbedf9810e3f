"""Read a request for a chat completion into the messages that chat templates take."""

import json
from collections.abc import AsyncIterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any, Literal

from pydantic import AliasPath, BaseModel, BeforeValidator, Field, ValidationError

from etude.config.section import as_list
from etude.data.chat.probes import Tools, call, said
from etude.episode import Message
from etude.hiding import in_strings
from etude.system.files import tables_beside
from etude.system.parsing import containers

_MAX_BYTES = 16_000_000  # of a request, which is several times the longest context
_MAX_VALUES, _MAX_DEPTH = 100_000, 64  # of its JSON
_MAX_STOPS = 64  # each of which is sought after every token
EPISODE_LIMIT = "episode_limit"  # the code of the refusal that asks an agent to end
_HARMLESS, _USUAL, _UNSUPPORTED = tables_beside(__file__).values()


class RequestError(Exception):
    """An error to send to the agent, which a retry would not mend."""

    def __init__(
        self, why: str, param: str | None = None, code: str = "invalid_value", status: int = 400
    ) -> None:
        super().__init__(why)
        self.param, self.code, self.status = param, code, status


class _FunctionCall(BaseModel):
    id: str | None = None
    name: str = Field(validation_alias=AliasPath("function", "name"))
    arguments: str | dict[str, Any] = Field("", validation_alias=AliasPath("function", "arguments"))


class _WireMessage(BaseModel, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_FunctionCall] | None = None
    tool_call_id: str | None = None


class _WireTool(BaseModel):
    type: Literal["function"] = "function"
    name: str = Field(validation_alias=AliasPath("function", "name"))
    shape: dict[str, Any] | None = Field(None, validation_alias=AliasPath("function", "parameters"))


class _Body(BaseModel, extra="allow"):
    messages: list[_WireMessage] = Field(min_length=1)
    model: str | None = None
    tools: list[_WireTool] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[str], BeforeValidator(as_list), Field(max_length=_MAX_STOPS)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


@dataclass(frozen=True)
class ChatRequest:
    """Two requests are equal if they ask for the same turn."""

    messages: list[Message]
    call_ids: frozenset[str]  # which have been taken out of `messages`
    tools: Tools
    limit: int | None
    stop: tuple[str, ...]
    overridden: Mapping[str, Any]  # the fields that have no effect
    model: str | None
    stream: bool
    stream_usage: bool


def _too_large(limit: str) -> RequestError:
    why = f"The request is over the limit of {limit}. Shorten its messages and tools' results."
    return RequestError(why, code="request_too_large", status=413)


async def read_request(chunks: AsyncIterable[bytes]) -> ChatRequest:
    raw = bytearray()
    async for chunk in chunks:  # counted as it comes, since a chunked request states no length
        raw += chunk
        if len(raw) > _MAX_BYTES:
            raise _too_large(f"{_MAX_BYTES // 10**6} MB")
    try:
        given = _read_json(raw)
        if not isinstance(given, dict):
            raise ValueError("it is another kind of value")
        body = _Body.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise RequestError(f"{place}: {fault['msg']}.", place) from None
    except ValueError as error:
        raise RequestError(f"The body is not a JSON object: {error}.") from None
    extra = body.model_extra or {}
    others = {k: v for k, v in extra.items() if v not in (None, [], _USUAL.get(k))}
    for key, (plain, fix) in _UNSUPPORTED.items():
        if key in others and others[key] not in plain:
            why = f"etude cannot honour {key}={others[key]!r:.40}. {fix}"
            raise RequestError(why, key, "unsupported_parameter")
    for message in body.messages:
        name = None if message.role == "tool" else message.name
        unread = {"name": name, **(message.model_extra or {})}
        others |= {f"messages.{key}": value for key, value in unread.items() if value}
    if body.messages[-1].role == "assistant":
        why = "The last message is the assistant's, which cannot be continued."
        raise RequestError(why, "messages")
    return ChatRequest(
        _messages(body.messages),
        frozenset(c.id for m in body.messages for c in m.tool_calls or () if c.id),
        None if others.get("tool_choice") == "none" else given.get("tools") or None,
        min(filter(None, [body.max_tokens, body.max_completion_tokens]), default=None),
        tuple(filter(None, body.stop or ())),
        {k: v for k, v in others.items() if k not in _UNSUPPORTED and k not in _HARMLESS},
        body.model,
        bool(body.stream),
        bool(body.stream_options and body.stream_options.get("include_usage")),
    )


def _read_json(text: str | bytearray) -> Any:
    try:
        value = json.loads(text)
        counts = accumulate(map(len, containers(value, _MAX_DEPTH - 1)))
        if any(count > _MAX_VALUES for count in counts):
            raise _too_large(f"{_MAX_VALUES:,} JSON values")
    except RecursionError:
        raise _too_large(f"{_MAX_DEPTH} levels of nesting") from None
    # A client may cut a text within a surrogate pair, which tokenizers refuse.
    return in_strings(lambda text: text.encode(errors="replace").decode(), value)


def _messages(messages: Sequence[_WireMessage]) -> list[Message]:
    """Drop the calls' ids. Templates pair results with calls by name and order, so set those."""
    calls: list[_FunctionCall] = []
    places: dict[str | None, int] = {}  # of those calls, by their ids
    first_result, placed = 0, []  # the number of a run's first result; messages with their order
    for number, given in enumerate(messages):
        message = said(given.role, _text(given.content, f"messages.{number}.content"))
        if given.role == "tool":
            place = places.get(given.tool_call_id, number - first_result)
            message["name"] = calls[place].name if place < len(calls) else given.name or "tool"
        else:
            first_result, place = number + 1, -1
        if given.role == "assistant":
            calls = given.tool_calls or []
            places = {each.id: n for n, each in reversed([*enumerate(calls)]) if each.id}
            parts = {
                "reasoning_content": given.reasoning_content,
                "tool_calls": [call(each.name, _arguments(each.arguments)) for each in calls],
            }
            message |= {key: value for key, value in parts.items() if value}
        placed.append((first_result, place, number, message))
    return [message for *_, message in sorted(placed)]


def _arguments(given: str | dict[str, Any]) -> Any:
    with suppress(ValueError, RequestError):
        return _read_json(given or "{}") if isinstance(given, str) else given
    return given


def _text(content: Any, place: str) -> str:
    match content:
        case None | str():
            return content or ""
        case list():
            return "".join(_text(part, place) for part in content)
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    why = f"{place} must be a text, or a list of text parts, as the policy reads nothing else."
    raise RequestError(why, place, "unsupported_content")
