import asyncio
import threading
from concurrent.futures import CancelledError

from etude.system.eventloop import EventLoop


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
