"""Calls on shared objects."""

import asyncio
from itertools import islice

import numpy as np

import nnburst

from .objects import CONCURRENCY
from .publisher import OBJECT, Progress
from .tally import EVENTS
from .workload import Workload, on_threads


class Replicas(Workload):
    has_replicas = True

    def connect(self):
        settings = {"batched": ["negate"], "replicas": 2, "call_timeout": self.limit}
        return self.share("Negator", "negator", **settings)

    def call(self, negator):
        # The first client's memory is watched, and room for large values would hide a small leak.
        size = self.chance.choice((1, 64, 3000, 100_000 if self.number % 2 else 7))
        x = self.chance.choice((np.empty, nnburst.empty))((1, size), np.int64)
        for _ in self.a_while():
            x[...] = number = self.unique()
            with self:
                if number % 10 == 0:  # The stream is dropped halfway.
                    self.tally.check([*islice(negator.count_from(number), 2)], [number, number + 1])
                elif number % 10 == 1:
                    try:
                        self.tally.check(negator.refuse(number), KeyError)
                    except KeyError as error:
                        self.tally.check(error.args, (number,))
                else:
                    self.tally.check(np.array_equal(negator.negate(x), -x), True)


class Repeats(Workload):
    event = "came through the C loop"
    seconds = 0.12

    def connect(self):
        settings = {"batched": ["double"], "max_batch": 8, "call_timeout": self.limit}
        return self.share("Doubler", "doubler", **settings)

    def call(self, doubler):
        on_threads(2, self.repeat, doubler)

    def repeat(self, doubler):
        rows = self.chance.choice((1, 1, 2, 3))
        steps = np.arange(rows * 8).reshape(rows, 8)
        for _ in self.a_while(60):
            x = steps + self.unique()
            with self:
                doubled, is_short = doubler.double(x)
                self.tally.check((doubled.tolist(), len(is_short)), ((2 * x).tolist(), rows))
                self.tally.add(EVENTS, int(is_short[0]))


class _Concurrent(Workload):
    event = "overlapped another call"

    def connect(self):
        settings = {"concurrency": CONCURRENCY, "stateful": False, "call_timeout": self.limit}
        return self.share("Crowd", "crowd", **settings)

    def arguments(self):
        values = np.full(self.chance.choice((1, 1, 600)), self.unique())
        return values, self.chance.choice((0, 0, 0, 0.001))

    def check(self, values, negated, inside):
        found = negated.tolist(), inside
        self.tally.check(found, ((-values).tolist(), min(inside, CONCURRENCY)))
        self.tally.add(EVENTS, inside > 1)


class Threads(_Concurrent):
    def call(self, crowd):
        on_threads(3, self.negate, crowd)

    def negate(self, crowd):
        for _ in self.a_while():
            values, seconds = self.arguments()
            with self:
                self.check(values, *crowd.negate(values, seconds))


class Coroutines(_Concurrent):
    def call(self, crowd):
        asyncio.run(self.gather(crowd))

    async def gather(self, crowd):
        # It would outlast the hang timeout, and keep its turn, if its cancellation were lost.
        abandoned = asyncio.ensure_future(crowd.negate_later(np.zeros(1), 1000))
        asyncio.get_running_loop().call_later(self.chance.uniform(0, 0.005), abandoned.cancel)
        jobs = self.read(crowd), *(self.negate(crowd) for _ in range(3))
        _, *outcomes = await asyncio.gather(abandoned, *jobs, return_exceptions=True)
        for error in filter(None, outcomes):
            raise error

    async def negate(self, crowd):
        for _ in self.a_while():
            values, seconds = self.arguments()
            with self:
                self.check(values, *await crowd.negate_later(values, seconds))

    async def read(self, crowd):
        start = self.unique()
        with self:
            found = [number async for number in crowd.count_from(start)]
            self.tally.check(found, [*range(start, start + 4)])


class Parts(Workload):
    """It has no timeouts, since an addition that timed out may or may not have happened."""

    def connect(self):
        return self.share("Bank", "bank")

    def call(self, bank):
        totals = [self.unique() for _ in range(3)]
        accounts = [bank.open(total) for total in totals]
        for _ in self.a_while():
            at, amount = self.chance.randrange(3), self.chance.randrange(1000)
            account, way = accounts[at], amount % 8
            if way == 0:
                accounts[at], totals[at] = bank.open(amount), amount
            elif way == 1:
                account.total = totals[at] = self.unique()
            elif way == 2:
                self.tally.check(bank.reserve.total, 7)
            elif way == 3:
                self.tally.check(bank.total_of(account), totals[at])
            else:
                totals[at] += amount
                self.tally.check(account.add(amount), totals[at])


class Streams(Workload):
    """A whole stream counts as one call."""

    def connect(self):
        return self.share("Reciter", "reciter", call_timeout=self.limit)

    def call(self, reciter):
        for _ in self.a_while(2):
            start, count = self.unique(), self.chance.choice((0, 1, 5, 20))
            wanted = self.chance.choice((2, 100, 100))
            with self:
                found = [*islice(reciter.recite(start, count), wanted)]
                self.tally.check(found, [*range(start, start + min(count, wanted))])


class PublishedObject(Workload):
    """Each answer or stream is of one version, and of none before the latest finished change."""

    has_replicas = True

    def connect(self):
        self.progress = Progress(self.folder, OBJECT)
        return nnburst.share(name=OBJECT, address=self.address)

    def call(self, follower):
        for _ in self.a_while():
            number, at_least = self.unique(), self.progress.done
            if number % 20:
                found = (follower.add(np.full((1, 2), number)) - number).ravel().tolist()
            else:
                found = list(follower.versions())
            version = min(max(at_least, found[0]), self.progress.begun)
            self.tally.check(found, [version] * (2 if number % 20 else 4))
