"""An object for other environments. It imports nothing that they may lack."""

import os
import sys
import time
from importlib import import_module

import numpy as np

import nnburst


class Guest:
    def __init__(self, *arguments):
        self.arguments = arguments
        self.state = {}

    def evaluate(self, expression, value=None):
        return eval(expression, {"np": np, "os": os, "sys": sys, "get": import_module, "x": value})

    def echo(self, value):
        return value

    def repeat(self, value, count):
        yield from [value] * count

    def sums(self, rows):
        return {"sums": rows.sum(1), "kinds": [type(rows).__name__] * len(rows)}

    def hold(self, path):
        return import_module("tests.support.objects").Tool().hold(path)

    def await_cancelling(self):
        while not nnburst.cancelled():
            time.sleep(0.001)
        self.state["cancelled"] = True

    def load_state_dict(self, state):
        self.state = dict(state)

    def import_in_child(self):
        with import_module("multiprocessing").get_context("spawn").Pool(1) as pool:
            return pool.apply(_ask_nnburst)


def _ask_nnburst():
    return sys.prefix, nnburst.cancelled()
