"""IPreparedModel."""

import json
import secrets
from contextlib import closing

from grpc import ServicerContext

from nnburst_shared.contract import wire
from nnburst_shared.contract.types import CONFIG_LEVEL, NO_TOKEN
from nnburst_shared.proto import hal_pb2 as pb

from ... import control
from ..clients.burst import BurstHandle
from ..clients.executions import StoredExecution
from ..clients.fences import FenceState
from ..clients.prepared_model import PreparedModelHandle
from ..clients.sessions import Session
from .fields import config_of, deadline_of
from .object_service import ExecutingService


class PreparedModelService(ExecutingService):
    def executeSynchronously(
        self, request: pb.ExecuteRequest | pb.ExecuteWithConfigRequest, context: ServicerContext
    ) -> pb.ExecutionReply:
        """Runs the request through a burst of its own, so that workers know only bursts."""
        invocation = pb.Invocation(
            request=request.request,
            memory_identifier_tokens=[NO_TOKEN] * len(request.request.pools),
            config=config_of(request),
        )
        burst_id, deadline = secrets.randbits(64), deadline_of(request)
        with self._driver.sessions.get(request.prepared_model.session) as session:
            burst = self._open_burst(session, request.prepared_model, deadline)
            session.add(burst_id, burst)
            # Also when the caller gives up, which cancels the execution.
            if not context.add_callback(lambda: session.release(burst_id)):
                session.release(burst_id)
            result = burst.execute(invocation.SerializeToString(), deadline)
            return wire.encode_result(result, burst.version)

    def executeFenced(
        self,
        request: pb.ExecuteFencedRequest | pb.ExecuteFencedWithConfigRequest,
        context: ServicerContext,
    ) -> pb.FenceReply:
        config, deadline = config_of(request), deadline_of(request.fencing)
        with self._driver.sessions.get(request.prepared_model.session) as session:
            if repeated := session.find(request.fencing.id, FenceState):
                return pb.FenceReply(name=repeated.name)
            burst = self._open_burst(session, request.prepared_model, deadline)
            with closing(StoredExecution(burst, request.request, config, deadline)) as execution:
                return self._run_fenced(session, execution, request.fencing)

    executeSynchronouslyWithConfig = executeSynchronously
    executeFencedWithConfig = executeFenced

    def createReusableExecution(
        self, request: pb.CreateExecutionRequest, context: ServicerContext
    ) -> pb.StatusReply:
        with self._driver.sessions.get(request.prepared_model.session) as session:
            burst = self._open_burst(session, request.prepared_model, None)
            session.add(request.id, StoredExecution(burst, request.request, request.config, None))
        return pb.StatusReply()

    def configureExecutionBurst(
        self, request: pb.ConfigureBurstRequest, context: ServicerContext
    ) -> pb.ConfigureBurstReply:
        model = request.prepared_model
        with self._driver.sessions.get(model.session) as session:
            burst = self._open_burst(session, model, deadline_of(request), not request.channel)
            session.add(request.id, burst)
        if not request.channel:
            return pb.ConfigureBurstReply()
        return pb.ConfigureBurstReply(
            channel_socket=burst.worker.socket_path, channel_ticket=burst.ticket
        )

    def callEngine(
        self, request: pb.CallEngineRequest, context: ServicerContext
    ) -> pb.CallEngineReply:
        with self._driver.sessions.get(request.prepared_model.session) as session:
            replica = session.get(request.prepared_model.id, PreparedModelHandle).replica
            command = control.CallEngine(replica.number, request.function)
            result = replica.worker.call(command, deadline_of(request))
        return pb.CallEngineReply(result_json=json.dumps(result))

    def inspect(self, request: pb.ObjectRef, context: ServicerContext) -> pb.InspectReply:
        with self._driver.sessions.get(request.session) as session:
            replica = session.get(request.id, PreparedModelHandle).replica
            state, reason = replica.worker.call(control.Inspect(replica.number), None)
        return pb.InspectReply(state=state, unbatched_reason=wire.encode_text(reason))

    def _open_burst(
        self, session: Session, model: pb.ObjectRef, deadline: int | None, relay: bool = True
    ) -> BurstHandle:
        prepared = session.get(model.id, PreparedModelHandle)
        takes_hints = self._driver.feature_level >= CONFIG_LEVEL
        return BurstHandle.open(prepared, takes_hints, relay, deadline)
