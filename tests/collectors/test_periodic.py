import asyncio

from fabwatch.collectors.base import Periodic


def test_a_read_is_due_at_once_and_then_once_in_each_period():
    now, reads = 0, []
    timer = Periodic(lambda: now, 30)
    for now in range(0, 70, 10):
        if timer.is_due():
            timer.restart()
            reads.append(now)
    assert reads == [0, 30, 60]


async def test_a_background_read_is_never_overlapped():
    timer, release = Periodic(lambda: 0, 0), asyncio.Event()
    timer.start(release.wait())
    assert not timer.is_due()
    release.set()
    await timer.wait()
    assert timer.is_due()


async def test_closing_cancels_a_background_read():
    timer = Periodic(lambda: 0, 30)
    timer.start(asyncio.Event().wait())
    await timer.close()
    assert not timer.is_running
