"""Four cameras, each in a process, capture into one bound buffer while the other is being read."""

import multiprocessing
from pathlib import Path

import numpy as np
from font import GLYPHS

import nnburst

FRAMES = 200


def capture(digit, random, frame):
    """Stands for a camera's driver, which writes where it is told to."""
    frame[...] = GLYPHS[digit] + random.normal(0, 0.1, frame.shape)


def watch(model, digit):
    random, readings = np.random.default_rng(digit), []
    running, filling = (model.bind({"pixels": (1, 5, 3)}) for _ in range(2))
    capture(digit, random, running.inputs["pixels"])
    for _ in range(FRAMES):
        running.start(timeout=5)
        capture(digit, random, filling.inputs["pixels"])
        running.wait()
        readings.append(running.outputs["probabilities"].argmax())
        running, filling = filling, running
    return readings.count(digit)


if __name__ == "__main__":
    model = nnburst.load(Path(__file__).with_name("digits.onnx"))
    digits = 1, 2, 4, 7
    with multiprocessing.Pool(len(digits)) as cameras:
        counts = cameras.starmap(watch, [(model, digit) for digit in digits])
    for digit, count in zip(digits, counts, strict=True):
        print(f"the camera that sees {digit} read it in {count} of {FRAMES} frames")
