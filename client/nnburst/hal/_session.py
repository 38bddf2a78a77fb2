"""What every HAL object of one connection shares."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import forking

from ._lifeline import Lifeline
from ._rpc import Rpc


class ClientSession:
    def __init__(self, path: str, deadline: int | None) -> None:
        self.rpc = Rpc(path)
        try:
            reply = self.rpc.call(lambda s: s.driver.openSession, pb.OpenSessionRequest(), deadline)
            self.lifeline = Lifeline(reply.lifeline, reply.session, deadline)
        except BaseException:
            self.rpc.close()
            raise
        self.secret = reply.session
        self.devices = tuple(reply.devices)
        self.features = frozenset(reply.features)
        self._ids = itertools.count(1)
        forking.watch(self)

    @contextmanager
    def creating(self, owner: object) -> Iterator[tuple[pb.ObjectRef, Callable[[], None]]]:
        """An id for an object in the driver, and its release, which also runs when `owner` goes."""
        reference = pb.ObjectRef(session=self.secret, id=next(self._ids))
        notify = self.lifeline.notify
        release = forking.finalize(owner, notify, pb.Notice.RELEASE_OBJECT, reference.id)
        try:
            yield reference, release
        except BaseException:
            release()  # The driver may have gone on without us.
            raise

    def close(self) -> None:
        self.lifeline.close()
        self.rpc.close()

    def _after_fork(self) -> None:
        self.rpc.close()
