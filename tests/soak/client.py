"""MODEL ADDRESS SEED TALLY: calls until stdin closes, and checks every answer."""

import random
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np

import nnburst

CALLS, WRONG, ERRORS, SLOWEST_MS, OBJECT_CALLS, STEPS, FOLLOWED = COLUMNS = range(7)
TIMEOUTS = (None, None, 0.05, 2.0)
STREAM = {"state": {"next_total": "total"}, "max_batch": 4}
NEGATOR = {
    "factory": "tests.soak.negator:Negator",
    "name": "negator",
    "batched": ["negate"],
    "replicas": 2,
}


def main(path, address, seed, tally_path):
    tally, chance = np.memmap(tally_path, np.int64, "r+"), random.Random(seed)
    transport = "grpc" if int(seed) % 8 == 7 else "channel"
    done = threading.Event()
    threading.Thread(target=lambda: (sys.stdin.read(), done.set()), daemon=True).start()
    published = np.memmap(Path(path).with_name("published"), np.int64, "r")
    model = negator = stream = follower = None
    while not done.is_set():
        try:
            model = model or nnburst.load(path, address=address, threads=1, transport=transport)
            call_a_while(model, chance, tally)
            timeout = TIMEOUTS[int(seed) % len(TIMEOUTS)]
            negator = negator or nnburst.share(**NEGATOR, address=address, call_timeout=timeout)
            call_object_a_while(negator, chance, tally, is_large=int(seed) % 2)
            stream = stream or nnburst.load(
                Path(path).with_name("stream.onnx"), address=address, transport=transport, **STREAM
            )
            step_a_while(stream, chance, tally, may_time_out=transport == "channel")
            follower = follower or nnburst.load("changing", address=address, transport=transport)
            follow_a_while(follower, chance, tally, published)
        except nnburst.InvalidArgumentError as error:
            if "neither a file nor a served model" not in str(error):
                raise
            tally[ERRORS] += 1  # The name went with its daemon, and is not back yet.
        except (nnburst.DeadObjectError, nnburst.DeviceUnavailableError):
            tally[ERRORS] += 1
            done.wait(0.02)


def call_a_while(model, chance, tally):
    size, timeout = chance.choice((1, 7, 64, 3000)), chance.choice(TIMEOUTS)
    way = chance.choice(("bound", "copied", "shared"))
    with model.bind({"x": (size,)}) as call:
        x = call.inputs["x"] if way == "bound" else np.empty(size, np.int64)
        x = nnburst.empty(size, np.int64) if way == "shared" else x
        for _ in range(300):
            # No two calls anywhere have the same answer.
            x[...] = number = chance.getrandbits(60)
            count, began = chance.choice((2, 2, 2, 0, 900)), time.monotonic()
            try:
                if way == "bound":
                    call.inputs["n"][...] = count
                    call.run(timeout)
                    results = call.outputs
                else:
                    results = model.run({"x": x, "n": np.array(count)}, timeout=timeout)
            except nnburst.MissedDeadlineError:
                tally[ERRORS] += 1
            else:
                is_right = results["y"].tolist() == [-number] * size
                tally[WRONG] += not is_right or results["copies"].tolist() != [number] * count
                tally[CALLS] += 1
            tally[SLOWEST_MS] = max(tally[SLOWEST_MS], 1000 * (time.monotonic() - began))


def step_a_while(stream, chance, tally, may_time_out):
    """Every step that answers counts once, and no other does, until the state is lost."""
    total, timeout = 0, chance.choice((*TIMEOUTS, 0.001)) if may_time_out else None
    try:
        stream.reset()
        for _ in range(100):
            x = np.full((1, 3), chance.randrange(1000), np.float32)
            try:
                found = stream.run(x, timeout=timeout)["y"]
            except nnburst.MissedDeadlineError:
                tally[ERRORS] += 1
                continue
            total += x[0, 0]
            tally[WRONG] += found.tolist() != [[total] * 3]
            tally[CALLS] += 1
            tally[STEPS] += 1
    except nnburst.StateLostError:
        tally[ERRORS] += 1


def follow_a_while(follower, chance, tally, published):
    """Each answer is of one version, and of none before the latest change that has returned."""
    x, is_bound = np.zeros((chance.choice((1, 2)), 4), np.float32), chance.random() < 0.5
    with follower.bind(x.shape) as call:
        call.inputs["x"] = x
        for _ in range(100):
            at_least = int(published[0])
            y = (call.run() or call.outputs if is_bound else follower.run(x))["y"]
            tally[WRONG] += not at_least <= y.min() == y.max()
            tally[CALLS] += 1
            tally[FOLLOWED] += 1


def call_object_a_while(negator, chance, tally, is_large):
    # The first client's memory is watched, and room for large values would hide a small leak.
    size = chance.choice((1, 64, 3000, 100_000 if is_large else 7))
    x = chance.choice((np.empty, nnburst.empty))((1, size), np.int64)
    for _ in range(60):
        x[...] = number = chance.getrandbits(60)
        began = time.monotonic()
        try:
            if number % 10 == 0:  # The stream is dropped halfway.
                is_right = [*islice(negator.count_from(number), 2)] == [number, number + 1]
            elif number % 10 == 1:
                is_right = negator.refuse(number)
            else:
                is_right = np.array_equal(negator.negate(x), -x)
        except KeyError as error:
            is_right = error.args == (number,) and number % 10 == 1
        except (nnburst.MissedDeadlineError, nnburst.StateLostError):
            tally[ERRORS] += 1
            continue
        tally[WRONG] += not is_right
        tally[CALLS] += 1
        tally[OBJECT_CALLS] += 1
        tally[SLOWEST_MS] = max(tally[SLOWEST_MS], 1000 * (time.monotonic() - began))


if __name__ == "__main__":
    main(*sys.argv[1:])
