"""The examples' web services, with the model in each worker's own process."""

import os
from importlib import import_module
from pkgutil import resolve_name

import nnburst


class Session:
    def __init__(self, path, threads):
        import onnxruntime

        (settings := onnxruntime.SessionOptions()).intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(path, settings)

    def run(self, feeds, timeout):
        return {"last_hidden_state": self._session.run(None, feeds)[0]}


def of(example):
    os.environ["OMP_NUM_THREADS"] = "1"  # Threads do not survive a fork.
    nnburst.load = Session
    nnburst.share = lambda factory, args, **_: resolve_name(factory)(*args)
    return import_module(example).app
