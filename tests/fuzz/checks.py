"""What several targets share."""

from contextlib import contextmanager

from nnburst_shared.contract.errors import Error

JSON_VALUES = [
    *("0", "-1", "1e999", "NaN", "1.5", "true", "null", "[]", "{}", "[[]]", "[1, [2]]", "[0, 2]"),
    *(str(2**31), str(2**63), "9" * 400, "[" * 2000 + "]" * 2000, '{"a": [1]}', '["a"]'),
    *('""', '"a"', '"\\ud800"', '"\\udcff"', '"\\u0000"', '[["a", "b"]]', '{"a": "b"}'),
]


@contextmanager
def accepted():
    """For what the project's own writer has made, where even a clean refusal is a fault."""
    try:
        yield
    except Error as error:
        raise AssertionError(f"valid input was refused: {error}") from error


def rewrite(path, content):
    with path.open("r+b" if path.exists() else "wb") as file:  # Emptying it would flush it.
        file.write(content)
        file.truncate()
