"""Write a policy's turn as OpenAI's API would send it: whole, or as server-sent events."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from etude.episode import Message
from etude.rollouts.agent.request import ChatRequest, RequestError

MODEL = "policy"


@dataclass(frozen=True)
class ChatResponse:
    message: Message
    call_ids: Sequence[str]
    truncated: bool
    prompt_tokens: int
    completion_tokens: int

    @property
    def finish_reason(self) -> str:
        return "length" if self.truncated else "tool_calls" if self.call_ids else "stop"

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
    message = response.wire_message()
    deltas: list[Message] = [{"role": "assistant", "content": message["content"] and ""}]
    deltas += [{key: message[key]} for key in ("reasoning_content", "content") if message.get(key)]
    for index, call in enumerate(message.get("tool_calls", ())):
        deltas.append({"tool_calls": [{"index": index, **call}]})
    chunks = [_choices(None, delta=delta) for delta in deltas]
    chunks.append(_choices(response.finish_reason, delta={}))
    header = _header(request, "chat.completion.chunk")
    if request.stream_usage:
        header["usage"] = None
        chunks.append({"choices": [], "usage": response.usage})
    for chunk in chunks:
        yield f"data: {json.dumps(header | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def error(refusal: RequestError) -> dict[str, Any]:
    fields = {"type": "invalid_request_error", "param": refusal.param, "code": refusal.code}
    return {"error": {"message": str(refusal), **fields}}
