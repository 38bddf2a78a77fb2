"""An object whose every kind of method can take long. A worker imports this file by its name."""

import asyncio
import os
import time
from contextlib import suppress

from .objects import Tool


def keep_the_gil(seconds):
    """It uses the CPU, and never gets back to the interpreter's loop."""
    all(map((time.monotonic() + seconds).__gt__, iter(time.monotonic, None)))


class Slow(Tool):
    async def hold_async(self, path):
        """It ignores cancellation."""
        holding = asyncio.create_task(asyncio.to_thread(self.hold, path))
        while not holding.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(holding)
        return holding.result()

    def hold_stream(self, path):
        yield 0
        yield self.hold(path)

    def hold_at_close(self, path):
        try:
            yield 0
        finally:
            self.hold(path)

    async def hold_async_stream(self, path):
        yield 0
        yield await self.hold_async(path)

    def hold_rows(self, rows, path):
        if len(rows) > 1 and rows[0]:
            self.hold(path)
        return [row + 1 for row in rows]

    def spin(self, seconds, path=None):
        if path:
            self.hold(path)
        keep_the_gil(seconds)
        return os.getpid()
