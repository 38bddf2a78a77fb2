"""STAGE FOLDER ADDRESS NUMBER: calls until stdin closes, and checks every answer."""

import select
import sys
import time
from itertools import cycle
from pathlib import Path

from . import language_calls, object_calls, scarce_calls, tensor_calls

AWAITED = "awaited"
"""A file in the folder of a stage that the soak is waiting for. Other stages then hold back.

Beside their clients, a worker that starts on two cores would take five times as long.
"""
WORKLOADS = {
    "main": (
        tensor_calls.Tensors,
        object_calls.Replicas,
        tensor_calls.Steps,
        object_calls.Threads,
        object_calls.Parts,
        tensor_calls.PublishedModel,
        object_calls.Coroutines,
        object_calls.Repeats,
        object_calls.Streams,
        object_calls.PublishedObject,
    ),
    "memory": (scarce_calls.Unloaded,),
    "gpu": (scarce_calls.GpuTurns,),
    "language": (language_calls.Generation,),
}


def main(stage, folder, address, number):
    workloads = [kind(Path(folder), address, int(number)) for kind in WORKLOADS[stage]]
    workloads[0].chance.shuffle(workloads)
    for workload in cycle(workloads):
        if select.select([sys.stdin], [], [], 0)[0]:
            return
        workload.run_round()
        if any(flag.parent.name != stage for flag in Path(folder).parent.glob(f"*/{AWAITED}")):
            time.sleep(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
