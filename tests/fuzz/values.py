"""Sizes, devices, requirements, interpreters and strict JSON, from any text or JSON value."""

import json
import math
import os
import sys
from contextlib import suppress
from fractions import Fraction

from nnburst_shared.contract import strict_json
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.sizes import parse_size
from nnburst_shared.objects.devices import checked_device
from nnburst_shared.objects.environments import checked_requirements, find_interpreter

from .checks import JSON_VALUES, accepted

VALUES = [
    *JSON_VALUES,
    "-Infinity",
    '"NaN"',
    '"~\\ud800"',
    '"~nobody-at-all"',
    '"-r a.txt"',
    "1e22",
]
_TEXTS = (
    *("4G", "1.5 GiB", "512mb", "1000000", "cuda:0", "cuda:12", "cpu", "a[b]>=1; os_name == 'x'"),
    *("a @ file:///b.whl", sys.executable, sys.prefix, "~/venv", "../bin/python"),
)


def seeds():
    documents = ["b", " a<5 "], {"a": [1.5, math.nan, {"b": -math.inf}], "c": None}, 4e9, *_TEXTS
    return [text.encode() for text in (*_TEXTS, *map(json.dumps, documents))]


def run(data):
    given = [os.fsdecode(data)]
    with suppress(ValueError, RecursionError):
        # Nothing that the project writes as JSON is nested deeply.
        given += [json.loads(data)] * (data.count(b"[") + data.count(b"{") < 100)
    for value in given:
        for check in check_size, check_device, check_requirements, check_interpreter, check_json:
            with suppress(InvalidArgumentError):
                check(value)


def check_size(value):
    size = parse_size(value, "it")
    number = (text := str(value).strip().upper()).rstrip("KMGTIB ")
    unit = text.removeprefix(number).strip().removesuffix("B")
    base = 1024 if unit.endswith("I") else 1000
    exact = Fraction(number) * base ** ["", "K", "M", "G", "T"].index(unit[:1])
    assert type(size) is int and size >= 10**6 and abs(size - exact) <= 1 + exact / 10**15


def check_device(value):
    device = checked_device(value)
    kind, _, number = device.partition(":")
    assert kind in ("cpu", "cuda") or value is None
    assert not number or (kind == "cuda" and int(number) >= 0)
    with accepted():
        assert checked_device(device or None) == device


def check_requirements(value):
    """uv must not take one for an option, or for two."""
    requirements = checked_requirements(value)
    assert all(text[0].isalnum() and len(text.splitlines()) == 1 for text in requirements)
    assert b"\0" not in "".join(requirements).encode()
    with accepted():
        assert checked_requirements(requirements[::-1]) == requirements


def check_interpreter(value):
    """It only looks at the file."""
    path = find_interpreter(value, sys.prefix)
    assert os.path.isabs(path) and os.access(path, os.X_OK) and not os.path.isdir(path)
    with accepted():
        assert find_interpreter(path, "/") == path


def check_json(value):
    def not_json(word):
        raise AssertionError(f"it holds a bare {word}")

    found = json.loads(strict_json.dumps(value), parse_constant=not_json)
    assert found == json.loads(json.dumps(value), parse_constant=str)
    if isinstance(value, list) and all(type(item) is float for item in value):
        assert repr(strict_json.read_floats(found)) == repr(value)
