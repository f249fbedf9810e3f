"""Pass one episode's requests from the server's thread to the loop that answers them."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

from etude.rollouts.agent.request import ChatRequest, RequestError
from etude.rollouts.agent.response import ChatResponse
from etude.system.threads import settle


@dataclass(eq=False)
class Pending:
    request: ChatRequest
    reply: Future[ChatResponse | RequestError] = field(default_factory=Future)
    abandoned: bool = False  # its client hung up before the reply


class Inbox:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: list[Pending] = []
        self._refusal: RequestError | None = None
        self._notified: Future[None] = Future()

    def post(self, request: ChatRequest, *, retry: bool) -> Pending:
        """A request that is sent again gets the same turn, unless it asks for another sample."""
        with self._lock:
            same = [pending for pending in self._requests if pending.request == request]
            if again := [p for p in same if p.abandoned] or (same[-1:] if retry else []):
                pending = again[0]
                pending.abandoned = False
            elif self._refusal:
                raise self._refusal.with_traceback(None)
            else:
                self._requests.append(pending := Pending(request))
        self.notify()
        return pending

    def waiting(self) -> list[Pending]:
        """The requests whose clients still wait for a reply, oldest first."""
        with self._lock:
            return [p for p in self._requests if not (p.reply.done() or p.abandoned)]

    def next_notification(self) -> Future[None]:
        """A future that the next `notify` ends. Take it before checking for news, or miss some."""
        self._notified = Future()
        return self._notified

    def notify(self) -> None:
        settle(self._notified, None)

    def close(self, refusal: RequestError) -> None:
        """Refuse the requests that are waiting, and all later ones."""
        with self._lock:
            self._refusal = refusal
        for pending in self._requests:
            settle(pending.reply, refusal)
