"""Ctrl-C and SIGTERM ask a run to save and stop. A second one acts as usual."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    requested = threading.Event()
    on_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if on_main}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def request(*_: object) -> None:
        requested.set()
        restore()
        log.warning("Saving and stopping after this step. Interrupt again to stop at once.")

    for number in usual:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        restore()
