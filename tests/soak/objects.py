"""The soak's shared objects. Each answer shows whether the driver has kept a promise."""

import asyncio
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np

from tests.support.fake_gpu import Network

CONCURRENCY = 4
BALLAST_MB = 40
GPU_MB = 10


class Negator:
    def negate(self, rows):
        return -rows

    def count_from(self, start):
        yield from range(start, start + 9)

    def refuse(self, number):
        raise KeyError(number)


class Crowd:
    """Each answer tells how many calls had the object when it began."""

    def __init__(self):
        self._inside = set()

    def negate(self, values, seconds):
        with self._entered() as inside:
            time.sleep(seconds)
            return -values, inside

    async def negate_later(self, values, seconds):
        with self._entered() as inside:
            await asyncio.sleep(seconds)
            return -values, inside

    async def count_from(self, start):
        for number in range(start, start + 4):
            await asyncio.sleep(0)
            yield number

    @contextmanager
    def _entered(self):
        self._inside.add(call := object())
        try:
            yield len(self._inside)
        finally:
            self._inside.remove(call)


class Account:
    def __init__(self, total):
        self.total = total
        self._lock = threading.Lock()  # It cannot be pickled, so the account stays in the worker.
        self._ballast = b"x" * 20_000  # So that leaked accounts show in the worker's memory.

    def add(self, amount):
        self.total += amount
        return self.total


class Bank:
    def __init__(self):
        self.reserve = Account(7)

    def open(self, total):
        return Account(total)

    def total_of(self, account):
        return account.total


class Reciter:
    def recite(self, start, count):
        """Its place is on `self`, so a stream that lost its turn would go wrong."""
        self._next = start
        for _ in range(count):
            self._next += 1
            yield self._next - 1


class Doubler:
    def double(self, rows):
        """Also tells whether the batch came the short way, through the C loop."""
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.endswith("repeats.py"):
            frame = frame.f_back
        return 2 * rows, np.full(len(rows), frame is not None)


class Versioned:
    def __init__(self, number):
        self._weights = self.weights(number)

    @staticmethod
    def weights(number):
        return {name: np.full(1000, number) for name in ("first", "second")}

    def state_dict(self):
        return {name: array.copy() for name, array in self._weights.items()}

    def load_state_dict(self, state):
        for name, array in state.items():
            self._weights[name][...] = array
            time.sleep(0.001)  # A call that came now would see two versions.

    def add(self, rows):
        return rows + [self._weights["first"][0], self._weights["second"][-1]]  # noqa: RUF005

    def versions(self):
        for array in 2 * [*self._weights.values()]:
            yield int(array[0])


class Heavy:
    def __init__(self, value):
        self._ballast = np.full(BALLAST_MB * 10**6, value, np.uint8)
        self._built_at = time.monotonic()

    def add(self, number):
        return number + int(self._ballast[number % len(self._ballast)]), self._built_at


class Register(Network):
    """Keeps a number for each client, in several pages of GPU memory."""

    def __init__(self):
        super().__init__(0, GPU_MB, GPU_MB)

    def swap(self, place, number):
        words = self.weights[0].array().view(np.int64)[place :: 1 << 17]
        earlier, words[:] = set(words.tolist()), number
        return earlier
