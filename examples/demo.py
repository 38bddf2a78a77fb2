"""Four processes share one model, in a driver that this script starts and stops."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from font import GLYPHS

import nnburst

MODEL = Path(__file__).with_name("digits.onnx")


def read_smudged(model, digit):
    noise = np.random.default_rng(digit).normal(0, 0.15, (1, 5, 3))
    [probabilities] = model.run((GLYPHS[digit] + noise).astype(np.float32))["probabilities"]
    print(
        f"process {os.getpid()} drew a smudged {digit}; "
        f"the model reads {probabilities.argmax()} ({probabilities.max():.0%})",
        flush=True,
    )


def command(*words):
    print("\n$ nnburst", *words, flush=True)
    subprocess.run([sys.executable, "-m", "nnburst", *words], check=True)


def main():
    with nnburst.load(MODEL) as model:
        try:
            readers = [
                multiprocessing.Process(target=read_smudged, args=(model, digit))
                for digit in (2, 4, 7, 9)
            ]
            for reader in readers:
                reader.start()
            for reader in readers:
                reader.join()
            command("status")
            command("bench", os.path.relpath(MODEL))
        finally:
            command("stop")
    return any(reader.exitcode for reader in readers)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        # A driver of the demo's own, so that stopping it disturbs nobody.
        os.environ["XDG_RUNTIME_DIR"] = directory
        os.environ.pop("NNBURST_ADDRESS", None)
        sys.exit(main())
