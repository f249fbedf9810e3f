import asyncio
import threading
from concurrent.futures import CancelledError

import pytest

from etude.system.threads import DaemonExecutor, EventLoop, TimedOut, map_on_threads


def test_work_that_arrives_while_the_loop_closes_is_cancelled():
    loop, cancelled = EventLoop(), []
    started, closing, arrived = (threading.Event() for _ in range(3))

    async def early():
        try:
            started.set()
            await asyncio.sleep(600)
        finally:
            closing.set()
            await asyncio.to_thread(arrived.wait, 60)

    async def late():
        arrived.set()
        await asyncio.sleep(600)

    def run(work):
        try:
            loop.run(work())
        except CancelledError:
            cancelled.append(work)

    threads = [threading.Thread(target=run, args=[work], daemon=True) for work in (early, late)]
    threads[0].start()
    assert started.wait(60)
    loop.close()
    assert closing.wait(60)
    threads[1].start()
    for thread in threads:
        thread.join(20)
    assert {*cancelled} == {early, late}


def test_calls_keep_their_order_and_their_thread_until_one_hangs():
    never = threading.Event()
    with DaemonExecutor(1) as executor:
        before = [executor.start(threading.current_thread, 30) for _ in range(2)]
        hung = executor.start(never.wait, 0.05, "too slow")
        after = [executor.start(threading.current_thread, 30) for _ in range(2)]
    with pytest.raises(TimedOut, match="too slow"):
        hung.result(30)
    first, second, third, fourth = (future.result(30) for future in before + after)
    assert first is second is not third is fourth
    never.set()
    for thread in (first, third):
        thread.join(30)
        assert not thread.is_alive()


def test_a_cancelled_call_frees_its_place_and_one_that_was_queued_never_runs():
    started, never, ran = threading.Event(), threading.Event(), []
    with DaemonExecutor(1) as executor:
        running = executor.start(lambda: (started.set(), never.wait()))
        queued, last = executor.submit(ran.append, 1), executor.submit(ran.append, 2)
    assert started.wait(30)
    queued.cancel()
    running.cancel()
    last.result(30)
    never.set()
    assert ran == [2]


def test_a_map_keeps_its_order_and_passes_an_error_on():
    assert map_on_threads(abs, range(-50, 0), 4) == [*range(50, 0, -1)]
    with pytest.raises(ZeroDivisionError):
        map_on_threads(lambda n: 1 / n, [1, 0, 2], 2)


def test_a_map_starts_no_more_work_after_an_error():
    release, started = threading.Event(), []

    def work(number):
        started.append(1 / number)
        release.wait(5)

    with pytest.raises(ZeroDivisionError):
        map_on_threads(work, [0, 1, 1, 1], 1)
    release.set()
    assert len(started) <= 1
