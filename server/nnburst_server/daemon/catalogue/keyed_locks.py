"""A lock for each key."""

import threading
import weakref
from collections.abc import Hashable


class KeyedLocks:
    """A key's lock lasts while some thread holds it or waits for it."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks: weakref.WeakValueDictionary[Hashable, threading.Lock]
        self._locks = weakref.WeakValueDictionary()

    def __getitem__(self, key: Hashable) -> threading.Lock:
        with self._guard:
            return self._locks.setdefault(key, threading.Lock())
