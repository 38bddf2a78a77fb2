"""Bounds how many tasks of an event loop use a model at once, and so its bursts."""

import threading
from typing import TYPE_CHECKING

from nnburst_shared.contract.errors import MissedDeadlineError
from nnburst_shared.system.clock import seconds_left

if TYPE_CHECKING:
    import asyncio


class AsyncLimiter(threading.local):
    """Has a semaphore for each thread, since a semaphore belongs to one event loop."""

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._current: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    async def enter(self, deadline: int | None) -> "asyncio.Semaphore":
        """Admits tasks in the order of their arrival. The caller releases the semaphore."""
        import asyncio  # Slow to import, and loaded already if this runs.

        loop = asyncio.get_running_loop()
        if not self._current or self._current[0] is not loop:
            self._current = loop, asyncio.Semaphore(self._at_once)
        semaphore = self._current[1]
        if deadline is None or not semaphore.locked():
            await semaphore.acquire()
            return semaphore
        try:
            async with asyncio.timeout(seconds_left(deadline)):
                await semaphore.acquire()
        except TimeoutError:
            raise MissedDeadlineError("the deadline passed behind the loop's other calls") from None
        return semaphore
