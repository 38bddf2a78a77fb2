"""Reads conformance vectors: JSON Lines, with one case on each."""

import gzip
import io
import json
import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nnburst_shared.contract.errors import InvalidArgumentError, os_errors
from nnburst_shared.contract.types import Array
from nnburst_shared.graph.types import DTYPES, Location, Subgraph

from ... import hal

_GZIP_MARK = b"\x1f\x8b"


class Case(NamedTuple):
    name: str
    main: Subgraph
    referenced: list[Subgraph]
    inline_values: bytes
    pool_values: bytes
    inputs: list[Array | None]
    expected: list[Array]
    ignored: list[int]
    relaxed: bool
    expects_failure: bool
    multinomial_tolerance: float

    @property
    def operations(self) -> set[str]:
        known = {kind.value: kind.name for kind in hal.OperationType}
        graphs = self.main, *self.referenced
        return {known.get(o.type, str(o.type)) for graph in graphs for o in graph.operations}


def read_lines(path: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, and what to call it."""
    with os_errors(f"cannot read {path!r}", InvalidArgumentError), open(path, "rb") as file:
        is_packed = file.peek(2).startswith(_GZIP_MARK)
        try:
            content = gzip.decompress(file.read()) if is_packed else file.read()
            text = content.decode("utf-8-sig")
        except (EOFError, zlib.error, UnicodeDecodeError) as error:
            raise InvalidArgumentError(
                f"{path!r} is neither UTF-8 text nor a whole gzip file of it: {error}"
            ) from None
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            yield f"{path!r}, line {number}", line


def parse(label: str, line: str) -> Case:
    try:
        return _case(json.loads(line))
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(
            f"{label} is no test vector: each line must be one JSON object ({error.msg})"
        ) from None
    except KeyError as error:
        raise InvalidArgumentError(
            f"{label} is no test vector: {error} is missing or unknown"
        ) from None
    except (
        ValueError,
        TypeError,
        IndexError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InvalidArgumentError(f"{label} is no test vector: {error}") from None


def _case(given: dict[str, Any]) -> Case:
    values = {"CONSTANT_COPY": bytearray(), "CONSTANT_POOL": bytearray()}
    main, *referenced = (_subgraph(g, values) for g in (given, *given.get("referenced", ())))

    def arrays(indexes: Any, data: list[Any]) -> list[Array]:
        operands = (dict(enumerate(main.operands)).get(index) for index in indexes)
        return [_array(operand, flat) for operand, flat in zip(operands, data, strict=False)]

    return Case(
        str(given["name"]),
        main,
        referenced,
        *(bytes(values["CONSTANT_COPY"]), bytes(values["CONSTANT_POOL"])),
        [array if array.size else None for array in arrays(main.input_indexes, given["inputs"])],
        arrays(main.output_indexes, given["expectedOutputs"]),
        given.get("ignoredOutputs", []),
        bool(given.get("relaxed")),
        bool(given.get("expectFailure")),
        float(given.get("multinomialTolerance") or 0),
    )


def _array(operand: hal.Operand | None, flat: list[float]) -> Array:
    """In the operand's shape, if that fits. Whether the operand is valid is the driver's to say."""
    with np.errstate(all="ignore"):
        array = np.array(flat).astype(DTYPES.get(operand.type if operand else -1, np.uint8))
    if (
        operand
        and math.prod(operand.dimensions) == array.size
        and min(operand.dimensions, default=0) >= 0
    ):
        return array.reshape(operand.dimensions)
    return array


def _code(kind: Any, value: str | int) -> int:
    return int(kind[value]) if isinstance(value, str) else value


def _subgraph(given: dict[str, Any], values: dict[str, bytearray]) -> Subgraph:
    operands = []
    for entry in given["operands"]:
        channels = entry.get("channelQuant") or {}
        operand = hal.Operand(
            _code(hal.OperandType, entry["type"]),
            tuple(entry["dimensions"]),
            entry.get("scale", 0.0),
            entry.get("zeroPoint", 0),
            _code(hal.Lifetime, entry["lifetime"]),
            Location(offset=entry.get("subgraph") or 0),
            tuple(channels.get("scales", ())),
            channels.get("channelDim", 0),
        )
        if entry["lifetime"] in values and entry.get("values") == []:  # As Android takes it.
            operand = operand._replace(lifetime=hal.Lifetime.NO_VALUE)
        elif (store := values.get(entry["lifetime"])) is not None:
            content = _array(operand, entry.get("values", [])).tobytes()
            operand = operand._replace(location=Location(0, len(store), len(content)))
            store += content + bytes(-len(content) % 4)
        operands.append(operand)
    operations = [
        hal.Operation(_code(hal.OperationType, entry["type"]), entry["inputs"], entry["outputs"])
        for entry in given["operations"]
    ]
    return Subgraph(operands, operations, given["inputIndexes"], given["outputIndexes"])
