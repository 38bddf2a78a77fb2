from collections.abc import Sequence


def printable(value: object) -> str:
    """Escapes what a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip(), flush=True)
