"""IExecution."""

from grpc import ServicerContext

from nnburst_shared.contract import wire
from nnburst_shared.proto import hal_pb2 as pb

from ..clients.executions import StoredExecution
from ..clients.fences import FenceState
from .fields import deadline_of
from .object_service import ExecutingService


class ExecutionService(ExecutingService):
    def executeSynchronously(
        self, request: pb.ComputeRequest, context: ServicerContext
    ) -> pb.ExecutionReply:
        with self._driver.sessions.get(request.execution.session) as session:
            execution = session.get(request.execution.id, StoredExecution)
            result = execution.run_for(deadline_of(request), context)
            return wire.encode_result(result, execution.burst.version)

    def executeFenced(
        self, request: pb.ComputeFencedRequest, context: ServicerContext
    ) -> pb.FenceReply:
        with self._driver.sessions.get(request.execution.session) as session:
            if repeated := session.find(request.fencing.id, FenceState):
                return pb.FenceReply(name=repeated.name)
            execution = session.get(request.execution.id, StoredExecution)
            return self._run_fenced(session, execution, request.fencing)
