"""Who owns what."""

import itertools
import logging
import secrets
import threading
from collections import deque
from time import monotonic
from typing import Protocol, TypeVar

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import DeadObjectError, InvalidArgumentError, past_limit
from nnburst_shared.system import capacity

from ..catalogue.loaded_model import Client


class Owned(Protocol):
    def close(self) -> None: ...


_Kind = TypeVar("_Kind", bound=Owned)
_REMEMBERED_RELEASES = 256
_log = logging.getLogger(__name__)


class Session:
    """One client. Each of its calls enters it in a `with` block, during which it cannot expire."""

    def __init__(self, number: int, lease_seconds: float) -> None:
        self.number = number
        self.client = Client(number)
        self.secret = secrets.token_bytes(16)
        self.lifeline_connected = threading.Event()
        self.closed = False
        self._lease_seconds = lease_seconds
        self._last_call = monotonic()
        self._calls = 0
        self._lock = threading.Lock()
        self._objects: dict[int, Owned] = {}
        self._early_releases: deque[int] = deque(maxlen=_REMEMBERED_RELEASES)

    def __enter__(self) -> "Session":
        with self._lock:
            self._calls += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._calls -= 1
            self._last_call = monotonic()

    @property
    def has_expired(self) -> bool:
        is_idle = not self.lifeline_connected.is_set() and not self._calls
        return is_idle and monotonic() - self._last_call > self._lease_seconds

    def add(self, object_id: int, owned: Owned) -> None:
        """Takes ownership, and closes `owned` if it cannot be kept."""
        surplus: Owned | None = owned
        try:
            with self._lock:
                if self.closed or object_id in self._early_releases:
                    raise DeadObjectError("the object was released before it was ready")
                if (count := len(self._objects) + 1) > limits.OBJECTS_PER_CLIENT:
                    what = "bursts, prepared models and other objects of one client"
                    raise past_limit(what, count, limits.OBJECTS_PER_CLIENT)
                surplus = self._objects.get(object_id)  # From a creation whose reply was lost.
                self._objects[object_id] = owned
        finally:
            if surplus:
                surplus.close()

    def find(self, object_id: int, kind: type[_Kind]) -> _Kind | None:
        found = self._objects.get(object_id)
        return found if isinstance(found, kind) else None

    def get(self, object_id: int, kind: type[_Kind]) -> _Kind:
        if found := self.find(object_id, kind):
            return found
        name = kind.__name__.removeprefix("Stored").removesuffix("Handle")
        raise InvalidArgumentError(f"this client has no {name} with the id {object_id}")

    def release(self, object_id: int) -> None:
        with self._lock:
            if not (owned := self._objects.pop(object_id, None)):
                self._early_releases.append(object_id)  # Its creation may still be under way.
        if owned:
            owned.close()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            objects, self._objects = self._objects, {}
        for owned in objects.values():
            owned.close()


class Sessions:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._by_secret: dict[bytes, Session] = {}
        self._last_seen = monotonic()

    def __len__(self) -> int:
        return len(self._by_secret)

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._by_secret else monotonic() - self._last_seen

    def open(self, lease_seconds: float) -> Session:
        if len(self) >= limits.CLIENTS:
            raise past_limit("clients", len(self) + 1, limits.CLIENTS)
        capacity.check_room("another client", capacity.FOR_NEWCOMERS)
        session = Session(next(self._numbers), lease_seconds)
        self._by_secret[session.secret] = session
        _log.debug("client %d has come", session.number)
        return session

    def get(self, secret: bytes) -> Session:
        if session := self._by_secret.get(secret):
            return session
        raise DeadObjectError("the session has ended: it was closed, or the driver was restarted")

    def close(self, session: Session) -> None:
        self._last_seen = monotonic()
        if self._by_secret.pop(session.secret, None):
            _log.debug("client %d has gone", session.number)
        session.close()

    def expire(self) -> None:
        for session in list(self._by_secret.values()):
            if session.has_expired:
                self.close(session)
