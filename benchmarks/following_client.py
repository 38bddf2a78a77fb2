"""ADDRESS NAME WIDTH PAUSE STATE: calls a name until stdin closes, and prints what it saw.

STATE is a file of two numbers: the latest change that has returned, and the present phase.
"""

import json
import sys
import threading
import time
from collections import defaultdict

import numpy as np

import nnburst

address, name, width, pause, state = sys.argv[1:]
state, x = np.memmap(state, np.int64, "r"), np.zeros((1, int(width)), np.float32)
model, done = nnburst.load(name, address=address), threading.Event()
threading.Thread(target=lambda: (sys.stdin.read(), done.set()), daemon=True).start()
latencies, calls, failed, wrong = defaultdict(list), 0, 0, 0
print(flush=True)
while not done.is_set():
    (at_least, phase), began = state.tolist(), time.perf_counter()
    try:
        [y] = model.run(x).values()
    except nnburst.Error as error:
        print(error, file=sys.stderr)
        failed += 1
        continue
    if phase:
        latencies[phase].append(time.perf_counter() - began)
    calls += 1
    if at_least:
        wrong += not at_least <= y.min() == y.max() == model.version
    if float(pause):
        time.sleep(float(pause))
print(json.dumps({"calls": calls, "failed": failed, "wrong": int(wrong), "latencies": latencies}))
