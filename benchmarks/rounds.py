"""Client processes that call as fast as they can, in rounds."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

BIN_EDGES = np.geomspace(1e-7, 100, 600)
"""For histograms of calls' seconds."""


def serve_rounds(run, is_right):
    """In a client: calls until each time on stdin, checks the last answer, and prints the count."""
    for line in sys.stdin:
        end, count = float(line), 1
        answer = run()
        while time.monotonic() < end:
            answer = run()
            count += 1
        assert is_right(answer)
        print(count, flush=True)


def start_clients(stack, count, module, *arguments, warms=True):
    """Returns them when each has made a call, or with `warms` a second later."""
    command, root = [sys.executable, "-m", module, *arguments], Path(__file__).parents[1]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": root}
    clients = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(count)]
    for client in clients:  # Runs before their exits, so that they all end at once.
        stack.callback(client.stdin.close)
    calls_per_second(clients, 0)
    calls_per_second(clients, 1 if warms else 0)
    return clients


def calls_per_second(clients, seconds):
    start = time.monotonic()
    for client in clients:
        print(start + seconds, file=client.stdin, flush=True)
    return sum(int(client.stdout.readline()) for client in clients) / (time.monotonic() - start)


def all_rates(*sides, rounds=15):
    """Each side's calls per second, from alternating rounds of a second."""
    rates = [[calls_per_second(side, 1) for side in sides] for _ in range(rounds)]
    return np.array(rates).T


def median_rates(*sides, rounds=15):
    return np.median(all_rates(*sides, rounds=rounds), axis=1)


def mean_batch(driver, name):
    sizes = driver.model(name)["batch_sizes"]
    return sum(size * count for size, count in sizes.items()) / sum(sizes.values())
