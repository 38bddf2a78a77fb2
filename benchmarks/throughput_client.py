"""MODEL FEEDS.npz EXPECTED.npz [ADDRESS]: runs until each time on stdin, and prints the count."""

import sys
import time

import numpy as np

path, feeds, expected = sys.argv[1], dict(np.load(sys.argv[2])), dict(np.load(sys.argv[3]))
if address := sys.argv[4:]:
    import nnburst

    model = nnburst.load(path, address=address[0], threads=1)

    def run():
        return model.run(feeds).values()
else:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])

    def run():
        return session.run(None, feeds)


for line in sys.stdin:
    end, count = float(line), 1
    answer = run()
    while time.monotonic() < end:
        answer = run()
        count += 1
    assert all(map(np.array_equal, answer, expected.values()))
    print(count, flush=True)
