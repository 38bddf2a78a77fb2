"""Every peer at every size, number of clients and pace."""

import time
from contextlib import ExitStack, suppress

import numpy as np
import psutil

from . import roster

SIZES = 256, 16 << 10, 1 << 20, 25_000_000
CLIENTS = 1, 8, 64
GAPS = 0, 0.002
# 64 clients with 25 MB tensors would need up to 20 GB.
_MOST_BYTES_IN_FLIGHT = 256 << 20


def tell(clients, *words):
    for client in clients:
        print(*words, file=client.stdin, flush=True)
    for client in clients:
        assert client.stdout.readline() == "done\n", "a client failed"


def start_clients(stack, peer, folder, count):
    return [stack.enter_context(roster.start("call", peer, folder, n)) for n in range(count)]


def _cpu_seconds(processes):
    """Of each of their threads, in the scheduler's nanoseconds: ticks would be too coarse."""
    found = {}
    for process in processes:
        with suppress(psutil.Error, OSError):
            for thread in process.threads():
                with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as figures:
                    found[thread.id] = int(figures.read().split()[0]) / 1e9
    return found


def run_round(clients, servers, folder, gap, seconds):
    processes = [*(psutil.Process(client.pid) for client in clients), *servers()]
    before, start = _cpu_seconds(processes), time.monotonic() + 0.02
    tell(clients, "run", gap, start, start + seconds)
    elapsed = time.monotonic() - start
    cpu = sum(used - before.get(thread, 0) for thread, used in _cpu_seconds(processes).items())
    tell(clients, "check")
    times = np.concatenate([np.load(f"{folder}/times{n}.npy") for n in range(len(clients))])
    p50, p99 = np.percentile(times, (50, 99)) * 1e6
    return {
        "p50_us": round(p50, 1),
        "p99_us": round(p99, 1),
        "calls_per_second": round(len(times) / elapsed),
        "cpu_us_per_call": round(cpu / len(times) * 1e6, 1),
    }


def _megabytes(processes):
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += psutil.Process(process.pid).memory_full_info().pss
    return round(total / 1e6)


def measure(folder, seconds):
    for count in CLIENTS:
        for peer in roster.PEERS:
            if peer == roster.POLLING_ICEORYX and count > 1:  # Needs a core for each process.
                continue
            with roster.server(peer, folder) as servers, ExitStack() as stack:
                clients = start_clients(stack, peer, folder, count)
                for size in (size for size in SIZES if size * count <= _MOST_BYTES_IN_FLIGHT):
                    tell(clients, "size", size)
                    run_round(clients, servers, folder, 0, 1 if size == SIZES[0] else 0.1)
                    for gap in GAPS:
                        figures = run_round(clients, servers, folder, gap, seconds)
                        cell = {
                            "clients": count,
                            "bytes": size,
                            "gap_ms": round(gap * 1000),
                            "peer": peer,
                        }
                        yield cell | figures | {"memory_mb": _megabytes([*clients, *servers()])}
