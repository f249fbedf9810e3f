"""One episode's requests, on their way from the server's thread to the script that answers them."""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from etude.rollouts.agent.request import Question, Refusal
from etude.rollouts.agent.response import Answer


@dataclass(eq=False)
class Ticket:
    question: Question
    reply: Future[Answer | Refusal] = field(default_factory=Future)
    abandoned: bool = False  # its client hung up before the reply


class Inbox:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tickets: list[Ticket] = []
        self._refusal: Refusal | None = None
        self._bell: Future[None] = Future()

    def post(self, question: Question, *, retry: bool) -> Ticket:
        """A request that is sent again gets the same turn, unless it asks for another sample."""
        with self._lock:
            same = [ticket for ticket in self._tickets if ticket.question == question]
            if again := [t for t in same if t.abandoned] or (same[-1:] if retry else []):
                ticket = again[0]
                ticket.abandoned = False
            elif self._refusal:
                raise self._refusal.with_traceback(None)
            else:
                self._tickets.append(ticket := Ticket(question))
        self.ring()
        return ticket

    def waiting(self) -> list[Ticket]:
        """Those whose clients wait for a reply, the oldest first."""
        with self._lock:
            return [t for t in self._tickets if not (t.reply.done() or t.abandoned)]

    def first(self) -> Ticket | None:
        return next(iter(self.waiting()), None)

    def bell(self) -> Future[None]:
        """Ends at the next `ring`. Take it before looking for what it would announce."""
        self._bell = Future()
        return self._bell

    def ring(self) -> None:
        with suppress(InvalidStateError):
            self._bell.set_result(None)

    def close(self, refusal: Refusal) -> None:
        """Refuse those that wait, and all that come."""
        with self._lock:
            self._refusal = refusal
        for ticket in self._tickets:
            if not ticket.reply.done():
                ticket.reply.set_result(refusal)
