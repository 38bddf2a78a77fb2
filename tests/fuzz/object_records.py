"""A recipe's first line, the journal of reads and a state file give back what was written."""

import io
import json
import os
import struct
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.objects import state_files
from nnburst_shared.objects.reads import FileRead, FileWritten, Reads, VariableRead, journal_line
from nnburst_shared.objects.surroundings import Surroundings

from .checks import JSON_VALUES, accepted

VALUES = [*JSON_VALUES, '"O"', '"V8"', '"<U2"', '"O,i4"', '"torch.load"', "[-1]", "-64", "[2, 0]"]
_DTYPES = "?", "u1", "<i2", ">i4", "<f2", "<f8", "<c8", "S3"
_ELEMENTS = 256
state_files.find_torch = lambda: None  # It takes seconds to import.


def seeds():
    full = Surroundings("/a", ["/a", ""], {"m": "/a/m.py"}, ["f"], {"f": ["x"]}, {"x": 0.5})
    for each in Surroundings("", [], {}), full._replace(requirements=["a"], device="cuda"):
        each.write(file := io.BytesIO())
        yield file.getvalue()
    yield json.dumps([["a", "<f4", [2, 3], 0], ["b", "torch.int64", [], 64]]).encode()
    yield "/a/größe\n\0stamp\0digest\0/a/größe\n\0NAME".encode() + b"\xff"


def run(data):
    texts = os.fsdecode(data).split("\0")[:12]
    check_recipe(data, texts)
    check_journal(texts, len(data))
    check_state(data, texts)
    check_state_table(data)


def check_recipe(data, texts):
    recipes = [Surroundings(texts[0], texts, dict.fromkeys(texts, texts[-1]), interpreter=texts[0])]
    with suppress(InvalidArgumentError):
        recipes.append(Surroundings.read(io.BytesIO(data)))
    for recipe in recipes:
        recipe.write(file := io.BytesIO())
        with accepted():
            again = Surroundings.read(rest := io.BytesIO(file.getvalue() + b"pickles"))
        assert (json.dumps(again), rest.read()) == (json.dumps(recipe), b"pickles")


def check_journal(texts, number):
    """Only a worker writes one, but with any names, and it may die at any byte."""
    records = []
    for at, text in enumerate(texts):
        kinds = FileRead(text, texts[at - 1], text), FileWritten(text), VariableRead(text, True)
        records.append(kinds[(at + len(text)) % 3])
    journal = b"".join(map(journal_line, records))
    for written in journal, journal[: number * 7919 % len(journal)]:
        found, expected = Reads.from_journal(written), Reads(records[: written.count(b"\n")])
        assert vars(found) == vars(expected)


def check_state(data, texts):
    state = {}
    for key in texts:
        dtype = np.dtype(_DTYPES[len(key) % len(_DTYPES)])
        array = np.frombuffer(data, dtype, min(len(key), len(data) // dtype.itemsize))
        ways = array, array[::-2], np.stack([array, array]).T, array[:1].squeeze(), key
        state[key] = ways[sum(os.fsencode(key)) % len(ways)]
    with accepted():
        packed = state_files.PackedState(state)
        packed.write(memory := np.empty(packed.size, np.uint8))
        found = state_files.read_state(memory)
    assert list(map(_described, found.items())) == list(map(_described, state.items()))


def _described(item):
    key, value = item
    if isinstance(value, str):
        return item
    return key, value.dtype, value.shape, value.tobytes()


def check_state_table(table):
    """Its arrays lie within the file, and hold no pointers. The pickle is trusted."""
    head = struct.pack("<QQ", len(table), 0) + table
    memory = np.frombuffer(head.ljust(-(-len(head) // 64) * 64 + _ELEMENTS), np.uint8)
    try:
        with patch.object(state_files, "pickle", SimpleNamespace(loads=lambda _: {})):
            state = state_files.read_state(memory)
    except Exception:  # The worker answers that the object refused the state.
        return
    for array in state.values():
        start = array.ctypes.data - memory.ctypes.data
        assert not array.dtype.hasobject
        assert not array.nbytes or 0 <= start <= memory.size - array.nbytes
