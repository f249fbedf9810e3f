"""Write a policy's turn as OpenAI's API would send it: whole, or as server-sent events."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from etude.episode import Message
from etude.rollouts.agent.request import ChatRequest

MODEL = "policy"


@dataclass(frozen=True)
class ChatResponse:
    message: Message
    call_ids: Sequence[str]
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int

    @property
    def usage(self) -> dict[str, int]:
        read, written = self.prompt_tokens, self.completion_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def wire_message(self) -> Message:
        if not self.call_ids:
            return dict(self.message)
        calls = []
        for call_id, call in zip(self.call_ids, self.message["tool_calls"], strict=True):
            function = call["function"]
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            calls.append({"id": call_id, **call, "function": function | {"arguments": arguments}})
        return self.message | {"content": self.message["content"] or None, "tool_calls": calls}


def _header(request: ChatRequest, kind: str) -> dict[str, Any]:
    name, now = f"chatcmpl-{uuid.uuid4().hex}", int(time.time())
    return {"id": name, "object": kind, "created": now, "model": request.model or MODEL}


def _choices(finish_reason: str | None, **fields: Message) -> dict[str, Any]:
    return {"choices": [{"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason}]}


def completion(request: ChatRequest, response: ChatResponse) -> dict[str, Any]:
    choices = _choices(response.finish_reason, message=response.wire_message())
    return _header(request, "chat.completion") | choices | {"usage": response.usage}


def events(request: ChatRequest, response: ChatResponse) -> Iterator[str]:
    """The turn is complete, so one delta holds all of it."""
    delta = response.wire_message()
    for index, call in enumerate(delta.get("tool_calls", ())):
        call["index"] = index
    chunks = [_choices(None, delta=delta), _choices(response.finish_reason, delta={})]
    header = _header(request, "chat.completion.chunk")
    if request.stream_usage:
        header["usage"] = None
        chunks.append({"choices": [], "usage": response.usage})
    for chunk in chunks:
        yield f"data: {json.dumps(header | chunk)}\n\n"
    yield "data: [DONE]\n\n"
