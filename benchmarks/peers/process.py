"""serve PEER FOLDER, or call PEER FOLDER NUMBER: a client that obeys the lines on its stdin."""

import sys
import time

import numpy as np

from .common import sample
from .roster import call


def time_calls(run, gap, start, end):
    clock, times = time.monotonic, []
    time.sleep(max(0, start - clock()))
    while True:
        if gap:
            time.sleep(gap)
        before = clock()
        y = run()
        times.append((after := clock()) - before)
        if after > end:
            return times, y


def obey(peer, folder, number):
    run = y = None
    for line in sys.stdin:
        order, *values = line.split()
        if order == "size":
            run = y = None
            x = sample(int(values[0]), number)
            run = call(peer, "connect", folder, x, number)
            for _ in range(3):
                run()
        elif order == "run":
            times, y = time_calls(run, *map(float, values))
        else:
            np.testing.assert_array_equal(y, np.maximum(x, 0))
            np.save(f"{folder}/times{number}.npy", times)
        print("done", flush=True)


role, peer, folder, *number = sys.argv[1:]
if role == "serve":
    call(peer, "serve", folder)
else:
    obey(peer, folder, int(number[0]))
