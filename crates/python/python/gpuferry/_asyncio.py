"""Awaits receipts on asyncio, with one socket for each event loop and no thread for each wait."""

import asyncio
import itertools
import weakref

from ._native import Receipt, _Wakeups


class Waiters:
    """The tasks of one event loop that await receipts."""

    def __init__(self) -> None:
        self.wakeups = _Wakeups()
        self.events: dict[int, asyncio.Event] = {}

    def wake(self) -> None:
        for token in self.wakeups.take():
            # A task that was cancelled has left its token behind.
            if token in self.events:
                self.events[token].set()


# By the id of their loop, which they keep alive. Its reader owns them until the last task is done.
_waiters: weakref.WeakValueDictionary[int, Waiters] = weakref.WeakValueDictionary()
_tokens = itertools.count()


async def wait(receipt: Receipt) -> None:
    loop = asyncio.get_running_loop()
    waiters = _waiters.get(id(loop))
    if waiters is None:
        waiters = _waiters[id(loop)] = Waiters()
        loop.add_reader(waiters.wakeups.fileno(), waiters.wake)

    token = next(_tokens)
    woken = waiters.events[token] = asyncio.Event()
    try:
        while not receipt._poll(waiters.wakeups, token):
            await woken.wait()
            woken.clear()
    finally:
        del waiters.events[token]
        if not waiters.events:
            del _waiters[id(loop)]
            loop.remove_reader(waiters.wakeups.fileno())
