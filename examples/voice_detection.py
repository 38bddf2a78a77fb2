"""SILERO.onnx SOUND.wav...: finds speech in streams of 16 kHz mono sound, a process for each.

The model's state stays in the driver, and the streams' steps run there in batches.
"""

import multiprocessing
import sys
import wave
from functools import partial

import numpy as np

import nnburst

RATE, STEP, CONTEXT = 16000, 512, 64


def listen(vad, path):
    """`vad` has arrived here pickled, so it has a state of its own."""
    window, speech = np.zeros((1, CONTEXT + STEP), np.float32), []
    with wave.open(path) as sound:
        while len(samples := np.frombuffer(sound.readframes(STEP), np.int16)) == STEP:
            window[0] = np.concatenate([window[0, -CONTEXT:], samples / 32768])
            if vad.run({"input": window, "sr": RATE})["output"].item() > 0.5:
                speech.append(sound.tell() / RATE)
    return f"speech from {speech[0]:.2f} to {speech[-1]:.2f} s" if speech else "no speech"


if __name__ == "__main__":
    model, *paths = sys.argv[1:]
    with (
        nnburst.load(model, state={"stateN": "state"}, max_batch=16) as vad,
        multiprocessing.Pool(len(paths)) as pool,
    ):
        for path, found in zip(paths, pool.map(partial(listen, vad), paths, 1), strict=True):
            print(f"{path}: {found}")
