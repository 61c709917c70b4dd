"""Uses CPU time in a coroutine, a greenlet or a gevent task, between switches to a sibling."""

import sys

from leaf import leaf


def with_asyncio():
    import asyncio

    async def inner(seconds):
        await asyncio.sleep(0)
        leaf(seconds)

    async def busy():
        for _ in range(5):
            await inner(0.03)

    async def idle():
        for _ in range(5):
            await asyncio.sleep(0)

    loop = asyncio.new_event_loop()
    loop.run_until_complete(asyncio.wait([loop.create_task(it()) for it in (busy, idle)]))


def inner(switch):
    switch()
    leaf(0.03)


def busy(switch):
    for _ in range(5):
        inner(switch)


def idle(switch, depth=3):
    while depth == 0:
        switch()
    idle(switch, depth - 1)


def with_greenlet():
    from greenlet import greenlet

    first, second = greenlet(busy), greenlet(lambda: idle(first.switch))
    first.switch(second.switch)


def with_gevent():
    import gevent

    gevent.spawn(idle, gevent.sleep)
    gevent.spawn(busy, gevent.sleep).join()


globals()[f"with_{sys.argv[1]}"]()
