"""The chat server that agents call. It listens on loopback, and a key reaches one episode."""

import asyncio
import json
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from etude.errors import TrainingError, os_explained
from etude.rollouts.agent.inbox import Inbox
from etude.rollouts.agent.request import MAX_BYTES, Refusal, read_question, too_large
from etude.rollouts.agent.response import MODEL, completion, error, events

_HOST = "127.0.0.1"
_LISTED = {"id": MODEL, "object": "model", "created": 0, "owned_by": "etude"}


def _bad_key() -> Refusal:
    why = "No episode in play has this key. Use the api_key that the agent was called with."
    return Refusal(why, code="invalid_api_key", status=401)


class AgentServer:
    def __init__(self, refused: Callable[[Refusal], None]) -> None:
        """`refused` hears of an episode's faulty requests, whose errors an agent may swallow."""
        self._inboxes: dict[str, Inbox] = {}
        self._refused = refused
        # Only where the protocol is named does asyncio send small packets at once.
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        with os_explained(f"env.agent cannot be served on {_HOST}", kind=TrainingError):
            self._socket.bind((_HOST, 0))
            self._socket.listen(socket.SOMAXCONN)
        self.base_url = f"http://{_HOST}:{self._socket.getsockname()[1]}/v1"
        config = uvicorn.Config(
            self._app(),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=600,  # or it might hang up just as a client sends its next request
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        # On a loop of its own, which an agent that blocks cannot hold up.
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        asyncio.run(self._server.serve([self._socket]))

    @contextmanager
    def admitting(self, inbox: Inbox) -> Iterator[str]:
        """A key to the inbox, for as long as this lasts."""
        self._inboxes[key := f"etude-{secrets.token_urlsafe(24)}"] = inbox
        try:
            yield key
        finally:
            del self._inboxes[key]
            inbox.close(_bad_key())

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(5)
        self._socket.close()

    async def _inbox(self, request: Request) -> Inbox:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (inbox := self._inboxes.get(key)):
            raise _bad_key()
        return inbox

    def _app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, dependencies=[Depends(self._inbox)])

        @app.exception_handler(Refusal)
        async def refuse(_: Request, refusal: Refusal) -> Response:
            return _json(error(refusal), refusal.status, {"x-should-retry": "false"})

        @app.get("/v1/models")
        async def models() -> Response:
            return _json({"object": "list", "data": [_LISTED]})

        @app.get("/v1/models/{name:path}")
        async def model(name: str) -> Response:
            return _json(_LISTED | {"id": name})  # any name means the policy

        @app.post("/v1/chat/completions")
        async def chat(request: Request, inbox: Annotated[Inbox, Depends(self._inbox)]) -> Response:
            try:
                return await self._chat(request, inbox)
            except ClientDisconnect:
                return Response(status_code=400)  # which nobody reads

        @app.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
        async def other(request: Request, path: str) -> Response:
            why = (
                f"etude serves chat completions, not {request.method} /{path:.60}. Set the client "
                "to use them, with the base_url as it was given."
            )
            self._refused(refusal := Refusal(why, code="unknown_url", status=404))
            raise refusal

        return app

    async def _chat(self, request: Request, inbox: Inbox) -> Response:
        try:
            question = read_question(await _body(request))
        except Refusal as refusal:
            self._refused(refusal)
            raise
        # OpenAI's clients number their attempts.
        ticket = inbox.post(
            question, retry=request.headers.get("x-stainless-retry-count", "0") != "0"
        )
        # The reply is never cancelled, as a retry may come for it.
        reply, gone = asyncio.wrap_future(ticket.reply), asyncio.ensure_future(request.receive())
        either: list[asyncio.Future[Any]] = [reply, gone]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not gone.cancel():
            ticket.abandoned = True
            raise ClientDisconnect
        if isinstance(answer := reply.result(), Refusal):
            raise answer.with_traceback(None)
        if question.stream:
            text = "".join(events(question, answer))
            return Response(text, media_type="text/event-stream")
        return _json(completion(question, answer))


async def _body(request: Request) -> bytes:
    """One that is sent in chunks states no length."""
    body, refusal = bytearray(), too_large(f"{MAX_BYTES // 10**6} MB")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise refusal
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BYTES:
            raise refusal
    return bytes(body)


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, as the arguments of a call may hold half a character."""
    return Response(json.dumps(body), status, headers, "application/json")
