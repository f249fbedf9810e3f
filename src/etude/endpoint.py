"""An OpenAI-style HTTP server: concurrent requests, time-outs and bounded retries."""

import asyncio
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from etude.errors import EndpointError, InputError, first_line
from etude.eventloop import EventLoop
from etude.section import Section, Text

if TYPE_CHECKING:
    import httpx2

_WORTH_RETRYING = (408, 409, 425, 429)  # and every 5xx
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0  # seconds


class EndpointSettings(Section):
    """How to reach a server. None of it makes a run another run."""

    url: Text | None = None
    """An OpenAI-style server, such as `http://localhost:8000/v1`."""
    api_key_env: Text = "ETUDE_API_KEY"
    """The environment variable that holds the server's key, which is never logged or stored."""
    timeout: float = Field(120.0, gt=0)
    """Seconds for one request."""
    retries: int = Field(5, ge=0, le=100)
    """Further tries of a request, after waits that double from 0.5 s to at most 30 s."""
    concurrency: int = Field(16, ge=1, le=1024)
    """Requests at a time."""

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "http://unset")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError(
                "a url is stored with the run, so it cannot hold a password or a query. "
                "Put the key in the environment, as ETUDE_API_KEY"
            )
        known = parts.scheme in ("http", "https") and (url or "").isprintable()
        if not known or not parts.hostname or parts.port == 0:
            raise ValueError("a url is written like http://localhost:8000/v1")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _is_a_name(cls, name: str) -> str:
        if not (name.isidentifier() and name.isupper()):
            raise ValueError("api_key_env is an environment variable's NAME, not the key itself")
        return name


class Endpoint:
    def __init__(self, key: str, settings: EndpointSettings) -> None:
        """`key` is the table that holds the settings, for messages; "" at the top level."""
        self.prefix = f"{key}." if key else ""
        if settings.url is None:
            raise InputError(f"{self.prefix}url is required, such as http://localhost:8000/v1.")
        self.key, self._settings = key, settings
        url = settings.url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.url = url if urlsplit(url).path else f"{url}/v1"
        self._secret = os.environ.get(settings.api_key_env, "").strip()
        if not self._secret and settings.api_key_env != EndpointSettings().api_key_env:
            raise InputError(
                f"{self.prefix}api_key_env names {settings.api_key_env}, which is unset."
            )
        if not (self._secret.isascii() and self._secret.isprintable()):
            raise InputError(f"{settings.api_key_env} holds characters that no key has.")
        self._open: tuple[EventLoop, httpx2.AsyncClient] | None = None

    def request(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """The JSON reply to a POST or, with no body, a GET. `path` is relative to the url."""
        [reply] = self.map(path, [body])
        if isinstance(reply, EndpointError):
            raise reply
        return reply

    def map(self, path: str, bodies: Sequence[Mapping[str, Any] | None]) -> list[Any]:
        """Each request's reply, or an EndpointError if the server refuses that one as invalid.

        Raises EndpointError if the server is dead, or lets none of them in.
        """
        import httpx2

        # Async, as only cancelling can end a request whose reply trickles in for ever.
        loop, client = self._open = self._open or (
            EventLoop(),
            httpx2.AsyncClient(
                headers={"Authorization": f"Bearer {self._secret}"} if self._secret else {},
                timeout=None,
                limits=httpx2.Limits(max_connections=None),
            ),
        )
        url = str(httpx2.URL(f"{self.url}/").join(path))

        async def send_all() -> list[Any]:
            slots = asyncio.Semaphore(self._settings.concurrency)

            async def send(body: Mapping[str, Any] | None) -> Any:
                async with slots:
                    return await self._send(client, url, body)

            try:
                async with asyncio.TaskGroup() as group:  # one failure cancels the rest
                    tasks = [group.create_task(send(body)) for body in bodies]
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            return [task.result() for task in tasks]

        return loop.run(send_all())

    async def _send(
        self, client: "httpx2.AsyncClient", url: str, body: Mapping[str, Any] | None
    ) -> Any:
        import httpx2

        own, problem, wait = self._settings, "", 0.0
        # In ASCII, as text may hold half of a surrogate pair, which UTF-8 cannot.
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        headers = {"Content-Type": "application/json"} if content else {}
        for attempt in range(own.retries + 1):
            await asyncio.sleep(min(wait, _LONGEST_WAIT))
            wait = _FIRST_WAIT * 2**attempt
            try:
                async with asyncio.timeout(own.timeout):
                    response = await client.request(method, url, content=content, headers=headers)
            except (httpx2.HTTPError, TimeoutError) as error:
                late = isinstance(error, TimeoutError)
                problem = f"timed out after {own.timeout:g} s" if late else first_line(error)
                continue
            status = response.status_code
            if status == 200:
                with suppress(ValueError, RecursionError):
                    return json.loads(response.content)
            what = "not JSON" if status == 200 else f"HTTP {status}"
            problem = f"{what}: {self.redacted(response.text):.200}"
            if status in (400, 413, 422):
                return self.error(url, "refused a request", problem, status)
            if 200 < status < 500 and status not in _WORTH_RETRYING:
                advice = f"Check the url, and the key in {own.api_key_env}"
                raise self.error(url, f"refused. {advice}", problem, status)
            with suppress(KeyError, ValueError):
                wait = max(wait, float(response.headers["Retry-After"]))
        tries = f"{own.retries + 1} tries" if own.retries else "1 try"
        raise self.error(url, f"gave no usable reply in {tries}", problem)

    def redacted(self, text: str) -> str:
        """Text to quote in a message. Some servers repeat the key that they refuse."""
        if self._secret:
            escaped = json.dumps(self._secret)[1:-1]
            for form in (escaped.replace("/", "\\/"), escaped, self._secret):
                text = text.replace(form, "<key>")
        return " ".join(text.split())

    def error(self, url: str, what: str, problem: str, status: int = 0) -> EndpointError:
        where = f"{self.key or 'url'}: {url}"
        return EndpointError(f"{where} {what}. ({self.redacted(problem):.250})", status)

    def close(self) -> None:
        if self._open:
            (loop, client), self._open = self._open, None
            loop.run(client.aclose())
            loop.close()
