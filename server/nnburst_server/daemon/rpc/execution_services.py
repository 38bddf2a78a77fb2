"""IPreparedModel, IExecution and IBurst. Requests pass through unread: workers validate them."""

import secrets
from contextlib import closing

from grpc import ServicerContext

from nnburst_shared.contract import errors, wire
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import CONFIG_LEVEL, NO_TOKEN
from nnburst_shared.contract.validation import check_token
from nnburst_shared.proto import hal_pb2 as pb

from ..clients.executions import FencedRun, StoredExecution
from ..clients.fences import FenceState, Outcome
from ..clients.objects import BurstHandle, PreparedModelHandle
from ..clients.sessions import Session
from ..driver import Driver
from .fields import deadline_of


class ObjectService:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def release(self, request: pb.ObjectRef, context: ServicerContext) -> pb.StatusReply:
        with self._driver.sessions.get(request.session) as session:
            session.release(request.id)
        return pb.StatusReply()


class _ExecutingService(ObjectService):
    def reset(self, request: pb.ResetRequest, context: ServicerContext) -> pb.StatusReply:
        with self._driver.sessions.get(request.object.session) as session:
            found = session.find(request.object.id, BurstHandle)
            (found or session.get(request.object.id, PreparedModelHandle)).reset(
                deadline_of(request)
            )
        return pb.StatusReply()

    def _run_fenced(
        self, session: Session, execution: StoredExecution, fencing: pb.Fencing
    ) -> pb.FenceReply:
        run = FencedRun(execution, fencing, self._driver.fences)
        fence = self._driver.fences.create(is_of_execution=True)
        try:
            session.add(fencing.id, fence)
            run.start(session, fence)
        except Exception as exception:
            fence.settle(Outcome(errors.from_exception(exception)))
            session.release(fencing.id)
            raise
        return pb.FenceReply(name=fence.name)


class PreparedModelService(_ExecutingService):
    def executeSynchronously(
        self, request: pb.ExecuteRequest, context: ServicerContext
    ) -> pb.ExecutionReply:
        return self._execute(request, _plain_config(request), context)

    def executeSynchronouslyWithConfig(
        self, request: pb.ExecuteWithConfigRequest, context: ServicerContext
    ) -> pb.ExecutionReply:
        return self._execute(request, request.config, context)

    def executeFenced(
        self, request: pb.ExecuteFencedRequest, context: ServicerContext
    ) -> pb.FenceReply:
        return self._execute_fenced(request, _plain_config(request))

    def executeFencedWithConfig(
        self, request: pb.ExecuteFencedWithConfigRequest, context: ServicerContext
    ) -> pb.FenceReply:
        return self._execute_fenced(request, request.config)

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

    def _execute(
        self,
        request: pb.ExecuteRequest | pb.ExecuteWithConfigRequest,
        config: pb.ExecutionConfig,
        context: ServicerContext,
    ) -> pb.ExecutionReply:
        """Through a burst of its own, so that there is one way to execute."""
        invocation = pb.Invocation(
            request=request.request,
            memory_identifier_tokens=[NO_TOKEN] * len(request.request.pools),
            config=config,
        )
        burst_id, deadline = secrets.randbits(64), deadline_of(request)
        with self._driver.sessions.get(request.prepared_model.session) as session:
            burst = self._open_burst(session, request.prepared_model, deadline)
            session.add(burst_id, burst)
            # Also when the caller gives up, which cancels the execution.
            if not context.add_callback(lambda: session.release(burst_id)):
                session.release(burst_id)
            return wire.encode_result(burst.execute(invocation.SerializeToString(), deadline))

    def _execute_fenced(
        self,
        request: pb.ExecuteFencedRequest | pb.ExecuteFencedWithConfigRequest,
        config: pb.ExecutionConfig,
    ) -> pb.FenceReply:
        deadline = deadline_of(request.fencing)
        with self._driver.sessions.get(request.prepared_model.session) as session:
            if repeated := session.find(request.fencing.id, FenceState):
                return pb.FenceReply(name=repeated.name)
            burst = self._open_burst(session, request.prepared_model, deadline)
            with closing(StoredExecution(burst, request.request, config, deadline)) as execution:
                return self._run_fenced(session, execution, request.fencing)

    def _open_burst(
        self, session: Session, model: pb.ObjectRef, deadline: int | None, relay: bool = True
    ) -> BurstHandle:
        prepared, takes_hints = (
            session.get(model.id, PreparedModelHandle),
            self._driver.feature_level >= CONFIG_LEVEL,
        )
        return BurstHandle.open(prepared, session.number, takes_hints, relay, deadline)


class ExecutionService(_ExecutingService):
    def executeSynchronously(
        self, request: pb.ComputeRequest, context: ServicerContext
    ) -> pb.ExecutionReply:
        with self._driver.sessions.get(request.execution.session) as session:
            execution = session.get(request.execution.id, StoredExecution)
            return wire.encode_result(execution.run_for(deadline_of(request), context))

    def executeFenced(
        self, request: pb.ComputeFencedRequest, context: ServicerContext
    ) -> pb.FenceReply:
        with self._driver.sessions.get(request.execution.session) as session:
            if repeated := session.find(request.fencing.id, FenceState):
                return pb.FenceReply(name=repeated.name)
            execution = session.get(request.execution.id, StoredExecution)
            return self._run_fenced(session, execution, request.fencing)


class BurstService(_ExecutingService):
    def executeSynchronously(
        self, request: pb.BurstExecuteRequest, context: ServicerContext
    ) -> pb.ExecutionReply:
        return self._execute(request, _plain_config(request))

    def executeSynchronouslyWithConfig(
        self, request: pb.BurstExecuteWithConfigRequest, context: ServicerContext
    ) -> pb.ExecutionReply:
        return self._execute(request, request.config)

    def releaseMemoryResource(
        self, request: pb.ReleaseMemoryRequest, context: ServicerContext
    ) -> pb.StatusReply:
        check_token(request.memory_identifier_token)
        with self._driver.sessions.get(request.burst.session) as session:
            burst = session.get(request.burst.id, BurstHandle)
            burst.release_memory(request.memory_identifier_token, wait=True)
        return pb.StatusReply()

    def cancel(self, request: pb.CancelRequest, context: ServicerContext) -> pb.StatusReply:
        with self._driver.sessions.get(request.burst.session) as session:
            burst = session.get(request.burst.id, BurstHandle)
            burst.cancel(request.sequence)
            burst.settle(deadline_of(request))
        return pb.StatusReply()

    def _execute(
        self,
        request: pb.BurstExecuteRequest | pb.BurstExecuteWithConfigRequest,
        config: pb.ExecutionConfig,
    ) -> pb.ExecutionReply:
        if request.mode not in pb.ExecutionMode.values():
            raise InvalidArgumentError(f"{request.mode} is no ExecutionMode")
        invocation = pb.Invocation(
            request=request.request,
            memory_identifier_tokens=request.memory_identifier_tokens,
            config=config,
        ).SerializeToString()
        with self._driver.sessions.get(request.burst.session) as session:
            burst = session.get(request.burst.id, BurstHandle)
            result = burst.execute(invocation, deadline_of(request), request.sequence, request.mode)
        return wire.encode_result(result)


def _plain_config(request: wire.PlainRequest) -> pb.ExecutionConfig:
    return pb.ExecutionConfig(
        measure_timing=request.measure_timing,
        loop_timeout_duration_ns=wire.loop_timeout_of(request),
    )
