"""Batch inference with Ray Data. Each node loads the model once, for all of its tasks.

pip install 'ray[data]'
"""

from pathlib import Path

import numpy as np
import ray
from font import GLYPHS

import nnburst


def read(batch, model):
    digits = model.run(batch["data"])["probabilities"].argmax(axis=1)
    return {"digit": digits}


if __name__ == "__main__":
    model = nnburst.load(Path(__file__).with_name("digits.onnx"))
    images = ray.data.from_numpy([np.tile(GLYPHS, (100, 1, 1))] * 4)
    rows = images.map_batches(read, fn_args=[model], batch_size=250).take_all()
    print("digits read:", np.bincount([row["digit"] for row in rows]).tolist())
