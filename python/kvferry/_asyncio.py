"""Lets an event loop sleep until a transfer has ended, with no thread and no polling."""

import asyncio
import itertools
import os

from kvferry import _native


class _Waiters:
    """The tasks of one loop that await transfers. Owned by that loop's thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.ends = _native.Ends()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.ends.fileno(), self._wake)

    def _wake(self) -> None:
        os.eventfd_read(self.ends.fileno())
        for key in self.ends.take():
            if (future := self.futures.get(key)) is not None and not future.done():
                future.set_result(None)


_waiters: dict[asyncio.AbstractEventLoop, _Waiters] = {}
_keys = itertools.count()


async def ended(transfer: _native.Transfer) -> None:
    loop = asyncio.get_running_loop()
    if loop not in _waiters:
        _waiters[loop] = _Waiters(loop)
    waiters, key = _waiters[loop], next(_keys)
    waiters.futures[key] = loop.create_future()
    try:
        waiters.ends.watch(transfer, key)
        await waiters.futures[key]
    finally:
        del waiters.futures[key]
        if not waiters.futures:
            loop.remove_reader(_waiters.pop(loop).ends.fileno())
