"""Shapes as the int64 words of a reshaped call and its reply. No I/O."""

from array import array
from collections.abc import Iterable, Sequence

from ..contract.types import OutputShape, Shape


def pack_inputs(shapes: Iterable[Shape]) -> bytes:
    return array("q", [word for shape in shapes for word in (len(shape), *shape)]).tobytes()


def unpack_inputs(packed: bytes) -> list[Shape]:
    """Raises ValueError if the words are not whole shapes."""
    return [shape for _, shape in _records(packed, fields=0)]


def pack_outputs(shapes: Sequence[OutputShape], positions: Iterable[int]) -> bytes:
    words = array("q")
    for position in positions:
        dimensions, _, length = shapes[position]
        words.extend((position, length, len(dimensions), *dimensions))
    return words.tobytes()


def unpack_outputs(packed: bytes, earlier: Sequence[OutputShape]) -> tuple[OutputShape, ...]:
    """Returns `earlier`, with each packed output in its place. Raises ValueError or IndexError."""
    shapes = list(earlier)
    for (position, length), dimensions in _records(packed, fields=2):
        shapes[position] = OutputShape(dimensions, True, length)
    return tuple(shapes)


def _records(packed: bytes, fields: int) -> list[tuple[list[int], Shape]]:
    """Each record is `fields` words, a rank, and that many extents."""
    words, records, at = array("q", packed).tolist(), [], 0
    while at < len(words):
        start = at + fields + 1
        if start > len(words) or not 0 <= words[start - 1] <= len(words) - start:
            raise ValueError("a shape is cut short")
        end = start + words[start - 1]
        records.append((words[at : at + fields], tuple(words[start:end])))
        at = end
    return records
