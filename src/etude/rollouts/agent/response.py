"""A turn of the policy's as OpenAI would send it: whole, or as server-sent events."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from etude.episode import Message
from etude.rollouts.agent.request import Question, Refusal

MODEL = "policy"


@dataclass(frozen=True)
class Answer:
    message: Message
    call_ids: Sequence[str]
    cut: bool
    prompt_tokens: int
    completion_tokens: int

    @property
    def finish_reason(self) -> str:
        return "length" if self.cut else "tool_calls" if self.call_ids else "stop"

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


def _heading(question: Question, kind: str) -> dict[str, Any]:
    name, now = f"chatcmpl-{uuid.uuid4().hex}", int(time.time())
    return {"id": name, "object": kind, "created": now, "model": question.model or MODEL}


def _choices(finish_reason: str | None, **said: Message) -> dict[str, Any]:
    return {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}]}


def completion(question: Question, answer: Answer) -> dict[str, Any]:
    choices = _choices(answer.finish_reason, message=answer.wire_message())
    return _heading(question, "chat.completion") | choices | {"usage": answer.usage}


def events(question: Question, answer: Answer) -> Iterator[str]:
    message = answer.wire_message()
    deltas: list[Message] = [{"role": "assistant", "content": message["content"] and ""}]
    deltas += [{key: message[key]} for key in ("reasoning_content", "content") if message.get(key)]
    for index, call in enumerate(message.get("tool_calls", ())):
        deltas.append({"tool_calls": [{"index": index, **call}]})
    chunks = [_choices(None, delta=delta) for delta in deltas]
    chunks.append(_choices(answer.finish_reason, delta={}))
    heading = _heading(question, "chat.completion.chunk")
    if question.stream_usage:
        heading["usage"] = None
        chunks.append({"choices": [], "usage": answer.usage})
    for chunk in chunks:
        yield f"data: {json.dumps(heading | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def error(refusal: Refusal) -> dict[str, Any]:
    fields = {"type": "invalid_request_error", "param": refusal.param, "code": refusal.code}
    return {"error": {"message": str(refusal), **fields}}
