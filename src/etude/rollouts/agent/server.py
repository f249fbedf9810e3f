"""The chat server that agents call. It listens on loopback, and a key reaches one episode."""

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from etude.episode import Message
from etude.errors import TrainingError, os_explained
from etude.rollouts.agent.inbox import ChatResponse, Inbox
from etude.rollouts.agent.request import EPISODE_LIMIT, ChatRequest, RequestError, read_request
from etude.system.serving import HOST, LoopbackServer

_LISTED = {"id": "policy", "object": "model", "created": 0, "owned_by": "etude"}


def _bad_key() -> RequestError:
    why = "No episode in play has this key. Use the api_key that the agent was called with."
    return RequestError(why, code="invalid_api_key", status=401)


class AgentServer(LoopbackServer):
    def __init__(self, warn: Callable[[str, str], None]) -> None:
        """`warn` gets a topic and a text for each faulty request, as agents swallow errors."""
        self._inboxes: dict[str, Inbox] = {}
        self._warn = warn
        app = FastAPI(openapi_url=None, dependencies=[Depends(self._inbox)])
        app.exception_handler(RequestError)(self._refuse)
        app.exception_handler(ClientDisconnect)(lambda *_: Response(status_code=400))  # unread
        app.get("/v1/models")(_models)
        app.get("/v1/models/{name:path}")(_models)
        app.post("/v1/chat/completions")(self._chat)
        app.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])(_unknown)
        with os_explained(f"env.agent cannot be served on {HOST}", kind=TrainingError):
            super().__init__(app)  # whose loop no agent can block
        self.base_url = f"{self.url}/v1"

    @contextmanager
    def registered(self, inbox: Inbox) -> Iterator[str]:
        """Yield an API key that reaches this inbox until the context ends."""
        self._inboxes[key := f"etude-{secrets.token_urlsafe(24)}"] = inbox
        try:
            yield key
        finally:
            del self._inboxes[key]
            inbox.close(_bad_key())

    async def _inbox(self, request: Request) -> Inbox:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (inbox := self._inboxes.get(key)):
            raise _bad_key()
        return inbox

    async def _refuse(self, _: Request, refusal: RequestError) -> Response:
        if refusal.code != EPISODE_LIMIT and refusal.status != 401:
            topic = f"{refusal.code} {(refusal.param or '').partition('.')[0]}"
            self._warn(topic, f"A request of the agent's was refused. {refusal}")
        fields = {"type": "invalid_request_error", "param": refusal.param, "code": refusal.code}
        body = {"error": {"message": str(refusal), **fields}}
        return _json(body, refusal.status, {"x-should-retry": "false"})

    async def _chat(self, request: Request) -> Response:
        inbox, chat = await self._inbox(request), await read_request(request.stream())
        # OpenAI's clients number their attempts.
        pending = inbox.post(chat, retry=request.headers.get("x-stainless-retry-count", "0") != "0")
        # The reply is never cancelled, as a retry may come for it.
        reply, gone = asyncio.wrap_future(pending.reply), asyncio.ensure_future(request.receive())
        either: list[asyncio.Future[Any]] = [reply, gone]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not gone.cancel():
            pending.abandoned = True
            raise ClientDisconnect
        if isinstance(response := reply.result(), RequestError):
            raise response.with_traceback(None)
        return _completion(chat, response)


def _completion(request: ChatRequest, response: ChatResponse) -> Response:
    """A turn as OpenAI's API sends it. It is complete, so a stream has all of it in one delta."""
    message, reason = dict(response.message), response.finish_reason
    calls = message.get("tool_calls", ())
    if calls := [{"id": i, **call} for i, call in zip(response.call_ids, calls, strict=True)]:
        message |= {"content": message["content"] or None, "tool_calls": calls}
    for index, call in enumerate(calls):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        call["function"] = call["function"] | {"arguments": arguments}
        if request.stream:
            call["index"] = index
    read, written = response.prompt_tokens, response.completion_tokens
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    name, model = f"chatcmpl-{uuid.uuid4().hex}", request.model or _LISTED["id"]
    header = {"id": name, "object": "chat.completion", "created": int(time.time()), "model": model}
    if not request.stream:
        return _json(header | _choices(reason, message=message) | {"usage": usage})
    header["object"] = "chat.completion.chunk"
    chunks = [_choices(None, delta=message), _choices(reason, delta={})]
    if request.stream_usage:
        header["usage"] = None
        chunks.append({"choices": [], "usage": usage})
    events = "".join(f"data: {json.dumps(header | chunk)}\n\n" for chunk in chunks)
    return Response(f"{events}data: [DONE]\n\n", media_type="text/event-stream")


def _choices(finish_reason: str | None, **fields: Message) -> dict[str, Any]:
    return {"choices": [{"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason}]}


async def _models(name: str = "") -> Response:
    """The list, or one model. Any name means the policy."""
    return _json(_LISTED | {"id": name} if name else {"object": "list", "data": [_LISTED]})


async def _unknown(request: Request, path: str) -> Response:
    why = (
        f"etude serves chat completions, not {request.method} /{path:.60}. Set the client to use "
        "them, with the base_url as it was given."
    )
    raise RequestError(why, code="unknown_url", status=404)


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Write ASCII, as a call's arguments may hold half of a surrogate pair."""
    return Response(json.dumps(body), status, headers, "application/json")
