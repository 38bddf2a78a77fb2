"""Defaults that can be told from the same value given on purpose, by `is`.

A model that follows a name has the name's options, except where its caller has given others.
"""


class _DefaultText(str):
    __slots__ = ()


class _DefaultNumber(int):
    __slots__ = ()


DEVICE: str = _DefaultText("cpu")
MAX_BATCH: int = _DefaultNumber(1)
HANG_SECONDS = 120.0
"""Without `--hang-timeout`, how long work may take that nobody waits for."""
