"""A factory that prints, and then waits for the test."""

import sys

from .objects import Tool


def build(gate, text, fails=False):
    if text == "a bar":
        from tqdm import tqdm

        bar = tqdm(total=10, disable=None, mininterval=0)
        bar.update(7)
    else:
        print(f"earlier\nfirst\r{text}", end="", file=sys.stderr)
    (tool := Tool()).hold(gate)
    assert not (fails or sys.stdout.isatty() or sys.stderr.isatty())
    return tool
