"""Requests outside a burst: IPreparedModel's methods, and IExecution."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import BusyError
from nnburst_shared.contract.types import CONFIG_LEVEL, ExecutionResult
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.clock import check_deadline
from nnburst_shared.system.closing import Closing

from ._fence import Fence, fencing, new_fence
from ._request import SharedRequest
from ._session import ClientSession


class RequestSender:
    """Sends a whole request for each run."""

    def __init__(
        self, session: ClientSession, model: pb.ObjectRef, level: int, encoded: bytes
    ) -> None:
        invocation = pb.Invocation.FromString(encoded)
        self.session = session
        self._has_config = level >= CONFIG_LEVEL
        self._suffix = "WithConfig" if self._has_config else ""
        self._fields = wire.config_fields(invocation.config, self._has_config)
        self._fields |= {"prepared_model": model, "request": invocation.request}

    def run(self, deadline: int | None) -> pb.ExecutionReply:
        kind = pb.ExecuteWithConfigRequest if self._has_config else pb.ExecuteRequest
        request = kind(deadline_ns=deadline, **self._fields)
        method = f"IPreparedModel/executeSynchronously{self._suffix}"
        return self.session.rpc.call(method, request, pb.ExecutionReply, deadline)

    def launch(self, terms: pb.Fencing) -> pb.FenceReply:
        kind = pb.ExecuteFencedWithConfigRequest if self._has_config else pb.ExecuteFencedRequest
        request = kind(fencing=terms, **self._fields)
        method = f"IPreparedModel/executeFenced{self._suffix}"
        return self.session.rpc.call(method, request, pb.FenceReply, terms.deadline_ns or None)

    def close(self) -> None:
        pass


class StoredRequestSender(RequestSender):
    """Has the driver keep the request, as an IExecution."""

    def __init__(
        self, session: ClientSession, model: pb.ObjectRef, level: int, encoded: bytes
    ) -> None:
        super().__init__(session, model, level, encoded)
        with session.creating("execution") as self._stored:
            request = pb.CreateExecutionRequest(id=self._stored.reference.id, **self._fields)
            session.rpc.call(
                "IPreparedModel/createReusableExecution", request, pb.StatusReply, None
            )

    def run(self, deadline: int | None) -> pb.ExecutionReply:
        request = pb.ComputeRequest(execution=self._stored.reference, deadline_ns=deadline)
        return self.session.rpc.call(
            "IExecution/executeSynchronously", request, pb.ExecutionReply, deadline
        )

    def launch(self, terms: pb.Fencing) -> pb.FenceReply:
        request = pb.ComputeFencedRequest(execution=self._stored.reference, fencing=terms)
        deadline = terms.deadline_ns or None
        return self.session.rpc.call("IExecution/executeFenced", request, pb.FenceReply, deadline)

    def close(self) -> None:
        self._stored.release()


class ReusableExecution(Closing):
    """A request that can run again and again, one run at a time. It keeps its model and pools."""

    def __init__(self, model: object, request: SharedRequest, sender: RequestSender) -> None:
        self._model = model
        self._request = request
        self._sender = sender
        self._in_flight = threading.Lock()
        self._last_fence: Fence | None = None

    def compute(self, deadline: int | None = None) -> ExecutionResult:
        """Runs once, and returns the output shapes and the timing."""
        deadline = check_deadline(deadline)
        with self._running():
            result = wire.decode_result(self._sender.run(deadline))
            self._request.copy_out(result.output_shapes)
        return result

    def compute_fenced(
        self,
        wait_for: Iterable[Fence] = (),
        deadline: int | None = None,
        duration: int | None = None,
    ) -> Fence:
        """Returns at once. If an output lies in private memory, it waits for the run instead."""
        terms = fencing(wait_for, deadline, duration)

        def launch(reference: pb.ObjectRef) -> pb.FenceReply:
            terms.id = reference.id
            return self._sender.launch(terms)

        with self._running():
            self._last_fence = fence = new_fence(self._sender.session, launch, self._request)
            if self._request.has_private_outputs:
                fence.wait(deadline)
                self._request.copy_out(None)
        return fence

    def close(self) -> None:
        self._sender.close()

    @contextmanager
    def _running(self) -> Iterator[None]:
        busy = BusyError("the execution is already in flight")
        if not self._in_flight.acquire(blocking=False):
            raise busy
        try:
            if self._last_fence and self._last_fence.is_pending:
                raise busy
            self._last_fence = None
            self._request.copy_in()
            yield
        finally:
            self._in_flight.release()
