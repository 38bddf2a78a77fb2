"""What every HAL object of one connection shares."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from nnburst_shared.contract.errors import (
    ClosedError,
    ErrorStatus,
    InvalidArgumentError,
    MissedDeadlineError,
)
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import forking
from nnburst_shared.system.clock import check_deadline
from nnburst_shared.system.finalizers import Finalizer

from ._lifeline import Lifeline
from ._receipt import new_receipt
from ._rpc import Rpc

_GRACE_NS = 10**9


class _ObjectClosedError(ClosedError, InvalidArgumentError):
    """Programs catch either class for this."""

    status = ErrorStatus.INVALID_ARGUMENT


class RemoteObject:
    """An object in the driver. It is released there when this is released or collected."""

    def __init__(self, kind: str, reference: pb.ObjectRef, lifeline: Lifeline) -> None:
        self.release = Finalizer(self, lifeline.notify, pb.Notice.RELEASE_OBJECT, reference.id)
        self._kind = kind
        self._reference = reference

    @property
    def reference(self) -> pb.ObjectRef:
        if not self.release.is_pending:
            raise _ObjectClosedError(f"the {self._kind} is closed")
        return self._reference


class ClientSession:
    def __init__(self, path: str, deadline: int | None) -> None:
        self.rpc = rpc = Rpc(path)
        try:
            request = pb.OpenSessionRequest()
            reply = rpc.call("IDriver/openSession", request, pb.OpenSessionReply, deadline)
            self.lifeline = Lifeline(reply.lifeline, reply.session, deadline)
        except BaseException:
            rpc.close()
            raise
        rpc.path = reply.private_socket or path
        self.secret = reply.session
        self.devices = tuple(reply.devices)
        self.driver_release = reply.version
        self.lowered_limits = dict(reply.lowered_limits)
        self._ids = itertools.count(1)
        forking.watch(self)

    @contextmanager
    def creating(self, kind: str) -> Iterator[RemoteObject]:
        """Picks the id for an object that the block creates. A failed block releases it."""
        reference = pb.ObjectRef(session=self.secret, id=next(self._ids))
        remote = RemoteObject(kind, reference, self.lifeline)
        try:
            yield remote
        except BaseException:
            remote.release()  # The driver may have gone on without us.
            raise

    def change(
        self, method: str, request: pb.PublishRequest | pb.UpdateRequest, deadline: int | None
    ) -> pb.PublishReply:
        """Gives a name a new version. If it misses the deadline, the name has not changed."""
        if deadline is None:
            return self.rpc.call(method, request, pb.PublishReply, None)
        with new_receipt() as receipt:
            request.receipt = receipt.name
            try:  # The driver's own refusal says what was late, so it gets time to arrive.
                return self.rpc.call(method, request, pb.PublishReply, deadline + _GRACE_NS)
            except MissedDeadlineError:
                if version := receipt.withdraw():
                    return pb.PublishReply(version=version)
                raise

    def reset(self, service: str, reference: pb.ObjectRef, deadline: int | None) -> None:
        request = pb.ResetRequest(object=reference, deadline_ns=check_deadline(deadline))
        self.rpc.call(f"{service}/reset", request, pb.StatusReply, request.deadline_ns or None)

    def close(self) -> None:
        self.rpc.close()
        self.lifeline.close()

    def _after_fork(self) -> None:
        self.rpc.close(hang_up=False)
