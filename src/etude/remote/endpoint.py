"""An OpenAI-style HTTP server: concurrent requests, time-outs and bounded retries."""

import asyncio
import json
import logging
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

import tenacity

from etude.config.tables.endpoint import EndpointSettings
from etude.errors import EndpointError, InputError, did_you_mean, first_line
from etude.hiding import hide, remember
from etude.system.eventloop import EventLoop

if TYPE_CHECKING:
    import httpx2

log = logging.getLogger(__name__)

_WORTH_RETRYING = (408, 409, 425, 429)  # and every 5xx
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0  # seconds
_LONGEST_ASKED = 3600.0  # beyond it, as for a daily quota, a run had better save and stop


class _Transient(Exception):
    """A fault that may be gone at the next try."""

    def __init__(self, problem: str, limited: bool = False, asked: float = 0.0) -> None:
        super().__init__(problem)
        self.limited, self.asked = limited, asked


def _fault(state: tenacity.RetryCallState) -> _Transient:
    return cast(_Transient, state.outcome and state.outcome.exception())


def _seconds(retry_after: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError, OverflowError):
        date = parsedate_tz(retry_after)
        return max(0.0, mktime_tz(date) - time.time() if date else float(retry_after))
    return 0.0


def _wait(state: tenacity.RetryCallState) -> float:
    usual = tenacity.wait_exponential(multiplier=_FIRST_WAIT, max=_LONGEST_WAIT)
    return max(usual(state), _fault(state).asked)


def _quoted(text: str) -> str:
    """Some servers repeat the key that they refuse. It is hidden before the text is cut."""
    return " ".join(hide(text[:20_000]).split())


@contextmanager
def at_the_start() -> Iterator[None]:
    """With no run to save yet, a failing server is bad input."""
    try:
        yield
    except EndpointError as error:
        raise InputError(str(error)) from error


class Endpoint:
    def __init__(self, key: str, settings: EndpointSettings, megabytes: int = 256) -> None:
        """`key` is the table that holds the settings, for messages; "" at the top level.

        `megabytes` limits each reply.
        """
        self._megabytes = megabytes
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
        remember(self._secret)
        self._open: tuple[EventLoop, httpx2.AsyncClient] | None = None
        self._served, self._reached, self._told = 0, False, False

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
        retries, faults, served, since = self._settings.retries, 0, 0, 0.0

        def spent(state: tenacity.RetryCallState) -> bool:
            nonlocal faults, served, since
            if (fault := _fault(state)).asked > _LONGEST_ASKED:
                return True
            if not fault.limited:
                return (faults := faults + 1) > retries
            # Requests compete for a quota, so one may lose for as long as others get through.
            if served != self._served:
                served, since = self._served, state.idle_for
            waited = state.idle_for - since
            return state.attempt_number > retries and waited >= retries * _LONGEST_WAIT

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_Transient),
            wait=_wait,
            stop=spent,
            before_sleep=self._tell_of_long_wait,
        )
        try:
            return await retrying(self._try, client, url, body)
        except tenacity.RetryError as error:
            count, fault = error.last_attempt.attempt_number, error.last_attempt.exception()
            tries = f"{count} tries" if count > 1 else "1 try"
            raise self.error(url, f"gave no usable reply in {tries}", str(fault)) from None

    async def _try(
        self, client: "httpx2.AsyncClient", url: str, body: Mapping[str, Any] | None
    ) -> Any:
        import httpx2

        own = self._settings
        # In ASCII, as text may hold half of a surrogate pair, which UTF-8 cannot.
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        headers = {"Content-Type": "application/json"} if content else {}
        try:
            async with (
                asyncio.timeout(own.timeout),
                client.stream(method, url, content=content, headers=headers) as response,
            ):
                received = await self._received(url, response)
        except TimeoutError:
            raise _Transient(f"timed out after {own.timeout:g} s") from None
        except httpx2.HTTPError as error:
            raise _Transient(first_line(error)) from None
        self._reached, status = True, response.status_code
        if status == 200:
            with suppress(ValueError, RecursionError):
                reply = self._parsed(url, received)
                self._served += 1
                return reply
        what = "not JSON" if status == 200 else f"HTTP {status}"
        problem = f"{what}: {_quoted(received.decode(errors='replace')):.200}"
        if status in (400, 413, 422):
            return self.error(url, "refused a request", problem, status)
        if 200 < status < 500 and status not in _WORTH_RETRYING:
            advice = f"Check the url, and the key in {own.api_key_env}"
            raise self.error(url, f"refused. {advice}", problem, status)
        if asked := _seconds(response.headers.get("Retry-After", "")):
            problem = f"it asks for a wait of {asked:,.0f} s. {problem}"
        raise _Transient(problem, status == 429, asked)

    async def _received(self, url: str, response: "httpx2.Response") -> bytes:
        """Its size is counted once it is decompressed."""
        received = bytearray()
        async for chunk in response.aiter_bytes():
            received += chunk
            if len(received) > self._megabytes * 1e6:
                limit = f"the limit is {self._megabytes} MB. Check the url"
                raise self.error(url, "sent a reply that is too large", limit)
        return bytes(received)

    def _parsed(self, url: str, content: bytes) -> Any:
        return json.loads(content)

    def _tell_of_long_wait(self, state: tenacity.RetryCallState) -> None:
        if state.idle_for > _LONGEST_WAIT and not self._told:
            self._told = True
            log.warning("Waiting to try %s again. (%s)", self.url, _fault(state))

    def models(self) -> tuple[dict[str, Any] | None, str]:
        """The cards in /models by name, or None if it is no such list; and any refusal of it.

        Only a dead server is an error, as many keys may not list the models.
        """
        try:
            return {str(card["id"]): card for card in self.request("models")["data"]}, ""
        except (LookupError, TypeError):
            return None, ""
        except EndpointError as error:
            if not self._reached:
                raise
            return {}, str(error)

    @contextmanager
    def trial(self, model: str, listed: Collection[str]) -> Iterator[None]:
        """Around a first request. Servers answer to aliases and deployments that they omit."""
        unlisted = listed and {model, f"{model}:latest", f"models/{model}"}.isdisjoint(listed)
        where, advice = f"{self.prefix}model: {self.url}", f"{did_you_mean(model, listed):.200}"
        try:
            yield
        except EndpointError as error:
            if not unlisted:
                raise
            raise InputError(f"{where} does not serve '{model}'. {advice}\n{error}") from error
        if unlisted:  # and some give their one model for any name
            log.warning("%s answers to '%s', but does not list it. %s", where, model, advice)

    def error(self, url: str, what: str, problem: str, status: int = 0) -> EndpointError:
        where = hide(f"{self.key or 'url'}: {url}")
        return EndpointError(f"{where} {what}. ({_quoted(problem):.250})", status)

    def close(self) -> None:
        if self._open:
            (loop, client), self._open = self._open, None
            loop.run(client.aclose())
            loop.close()
