from collections.abc import Sequence

from nnburst_shared.system.terminal import printable as printable


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip(), flush=True)
