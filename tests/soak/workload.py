"""What all kinds of call have in common."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import nnburst

from .tally import FAILURES, ROUNDS, SLOWEST_MS, TIMEOUTS, Tally

LIMITS = None, None, 0.05, 2.0
"""The timeouts that calls have."""
LOSSES = nnburst.DeadObjectError, nnburst.DeviceUnavailableError, nnburst.StateLostError
LOSSES_LOG = "losses.log"


class Workload:
    """One kind of call in one client. A subclass has `connect`, and `call` for one round."""

    event = ""
    """What its EVENTS are, if it has any. A run without them fails."""
    seconds = 0.08
    """The length of a round. Quick kinds have longer ones, to keep the rate of calls high."""
    pause = 0.0
    """Seconds after each round. Costly kinds leave the cores to the others."""
    has_replicas = False
    """If so, a client hears of a replica's loss only when it next reaches that one."""

    def __init__(self, folder, address, number):
        self.folder, self.address, self.number = folder, address, number
        self.tally = Tally(folder / f"tally{number}", type(self).__name__)
        self.chance = random.Random(f"{number} {type(self).__name__}")
        self.limit = LIMITS[number % len(LIMITS)]
        self.target = None

    def run_round(self):
        began = time.monotonic()
        try:
            if self.target is None:
                self.target = self.connect()
            self.call(self.target)
            self.tally.add(ROUNDS)
        except nnburst.MissedDeadlineError:
            self.tally.add(TIMEOUTS)
        except LOSSES as error:
            self.tally.add(FAILURES)
            may_be_late = self.has_replicas and isinstance(error, nnburst.StateLostError)
            with open(self.folder / LOSSES_LOG, "a") as log:
                print(f"{may_be_late:d} {self.number} {type(self).__name__} {error!r}", file=log)
            time.sleep(0.02)
        counts = self.tally.counts
        counts[SLOWEST_MS] = max(counts[SLOWEST_MS], int(1000 * (time.monotonic() - began)))
        time.sleep(self.pause)

    def a_while(self, at_least=5):
        """On a crowded machine the time is soon up, and setting rounds up would be all the work."""
        end = time.monotonic() + self.seconds
        yield from range(at_least)
        while time.monotonic() < end:
            yield at_least

    def unique(self):
        """No two calls anywhere have the same answer."""
        return self.chance.getrandbits(60)

    def share(self, factory, name, **keywords):
        factory = f"tests.soak.objects:{factory}"
        return nnburst.share(factory, name=name, address=self.address, **keywords)

    def __enter__(self):
        """`with self` lets a round go on after a call has timed out."""

    def __exit__(self, kind, error, traceback):
        if is_timeout := isinstance(error, nnburst.MissedDeadlineError):
            self.tally.add(TIMEOUTS)
        return is_timeout


def on_threads(count, function, *args):
    with ThreadPoolExecutor(count) as threads:
        for job in [threads.submit(function, *args) for _ in range(count)]:
            job.result()
