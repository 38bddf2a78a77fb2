"""Keeps the latest few files mapped, since mapping a large one anew costs more than copying it."""

import os

import numpy as np

from ..contract.types import Array
from .mapping import map_file


class MappedFiles:
    def __init__(self, most: int) -> None:
        self._most = most
        self._mapped: dict[tuple[int, int], Array] = {}
        """A mapping keeps its file's number from being used again."""

    def of(self, descriptor: int) -> Array:
        found = os.fstat(descriptor)
        memory = self._mapped.pop(key := (found.st_ino, found.st_size), None)
        if memory is None:
            memory = np.frombuffer(map_file(descriptor, found.st_size), np.uint8)
        self._mapped = dict([*self._mapped.items(), (key, memory)][-self._most :])
        return memory
