"""Objects to share. A worker imports this file by its name."""

import asyncio
import os
import signal
import socket
import sqlite3
import threading
import time

import numpy as np


class PickyError(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Tool:
    """`label` only tells objects apart."""

    limit = 7

    def __init__(self, label=None):
        self.label, self.count, self.kept, self.log, self.batches = label, 0, None, [], []
        self.database, self.lock = sqlite3.connect(":memory:"), threading.Lock()

    def __call__(self, x, factor=2):
        return x * factor

    def __len__(self):
        return self.count

    def __getitem__(self, key):
        return {"a": 1}[key]

    @property
    def pid(self):
        return os.getpid()

    def echo(self, value):
        return value

    def apply(self, function, *args):
        return function(self, *args)

    def add(self, amount=1):
        before = self.count
        time.sleep(0)  # Another thread would get its turn here.
        self.count = before + amount
        return self.count

    def keep(self, value):
        self.kept = value

    def note(self, value):
        self.log.append(value)

    def close(self):
        return "the object's own close"

    def query(self):
        return self.database.execute("select 1").fetchone()

    def throw(self, error):
        raise error

    def hold(self, path):
        """Connects to the test, and returns once that hangs up."""
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(str(path))
            peer.recv(1)
        return os.getpid()

    def crash(self, tally=None, times=99):
        """Crashes until `tally` has that many lines."""
        if tally:
            with open(tally, "a+") as file:
                print(file=file, flush=True)
                if file.tell() > times:
                    return "survived"
        return os.kill(os.getpid(), signal.SIGKILL)

    def numbers(self, count):
        try:
            for number in range(count):
                self.log.append(number)
                if sent := (yield number):
                    yield sent
            return "done"
        finally:
            self.log.append("closed")

    async def later(self, value):
        await asyncio.sleep(0)
        return value

    async def ticks(self, count):
        for number in range(count):
            yield await self.later(number)

    def double(self, rows, plus=0):
        self.batches.append(len(rows))
        if type(rows) is list:
            return [2 * row + plus for row in rows]
        return 2 * rows + plus

    def total(self, rows):
        return np.sum(rows)


class Weights(Tool):
    """It keeps the very arrays that it is given, and takes them one by one."""

    def __init__(self):
        super().__init__()
        self.state = {"a": np.zeros(1), "b": np.zeros(1), "step": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        for key in self.state:
            self.state[key] = state[key]
            time.sleep(0.0005)

    def values(self):
        return list(self.values_lazily())

    def values_lazily(self):
        for key in self.state:
            yield int(np.max(self.state[key]))
            time.sleep(0.0005)

    async def values_later(self):
        return [await asyncio.sleep(0.0005, value) for value in self.values_lazily()]

    def add_step(self, rows, gate):
        self.hold(gate)
        return [row + self.state["step"] for row in rows]


class Talker:
    """Keeps a stream's context on itself, as llama-cpp-python does."""

    def __init__(self):
        self.lock = threading.Lock()

    def talk(self, start):
        self.context = start
        yield from self.go_on()

    def talk_locked(self, start):
        with self.lock:
            yield from self.talk(start)

    def talk_later(self, start):
        self.context = start
        return self.go_on()

    async def talk_async(self, start):
        for item in self.talk(start):
            yield await asyncio.sleep(0, item)

    def go_on(self):
        for _ in range(3):
            self.context += 1
            yield self.context
