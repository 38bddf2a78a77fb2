"""MODEL FOLDER [ADDRESS MAX_BATCH]: a client with a private copy, or of a driver."""

import sys

import numpy as np

from .rounds import serve_rounds

path, folder, *driver = sys.argv[1:]
feeds, expected = dict(np.load(f"{folder}/feeds.npz")), dict(np.load(f"{folder}/expected.npz"))
if driver:
    import nnburst

    model = nnburst.load(path, address=driver[0], threads=1, max_batch=int(driver[1]))

    def run():
        return model.run(feeds).values()
else:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])

    def run():
        return session.run(None, feeds)


def is_right(answer):
    pairs = zip(answer, expected.values(), strict=True)
    return all(np.allclose(ours, theirs, rtol=1e-4, atol=1e-5) for ours, theirs in pairs)


serve_rounds(run, is_right)
