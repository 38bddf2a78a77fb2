"""MODEL FOLDER: times calls for each line of stdin. It runs on any release of nnburst."""

import os
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np

import nnburst

path, folder = sys.argv[1:]
address, feeds = f"unix:{folder}/{os.getpid()}.sock", dict(np.load(f"{folder}/feeds.npz"))
command = [sys.executable, "-m", "nnburst", "serve", "--address", address]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
    next(line for line in driver.stderr if "listening" in line)
    model = nnburst.load(path, address=address, threads=1)
    call = model.bind({name: array.shape for name, array in feeds.items()})
    for name, array in feeds.items():
        call.inputs[name] = array
    call.run()
    np.testing.assert_equal(model.run(feeds), dict(call.outputs))
    time.sleep(2)  # The spare worker starts meanwhile.
    print(flush=True)
    cores = sorted(os.sched_getaffinity(0))
    for number, line in enumerate(sys.stdin):
        # Cores differ from moment to moment, so neither side keeps one to itself.
        os.sched_setaffinity(0, [cores[number % len(cores)]])
        os.sched_setaffinity(0, cores)
        way, gap = line.split()
        run, times = call.run if way == "call.run()" else partial(model.run, feeds), []
        end = time.perf_counter() + 0.05
        while time.perf_counter() < end:
            if float(gap):
                time.sleep(float(gap))
            before = time.perf_counter()
            run()
            times.append(time.perf_counter() - before)
        print(statistics.median(times[len(times) // 4 :]) * 1e6, flush=True)
    driver.terminate()
