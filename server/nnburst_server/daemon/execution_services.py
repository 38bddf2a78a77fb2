"""IPreparedModel and IBurst. Requests pass through unread: the worker validates them."""

import secrets

from grpc import ServicerContext

from nnburst_shared import wire
from nnburst_shared.errors import InvalidArgumentError
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.types import CONFIG_LEVEL, NO_TOKEN
from nnburst_shared.validation import check_token

from .driver import Driver
from .fields import deadline_of
from .objects import Burst, PreparedModel
from .sessions import Session


class _ObjectService:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def reset(self, request: pb.ResetRequest, context: ServicerContext) -> pb.StatusReply:
        with self._driver.sessions.get(request.object.session) as session:
            found = session.find(request.object.id, Burst)
            (found or session.get(request.object.id, PreparedModel)).reset(deadline_of(request))
        return pb.StatusReply()

    def release(self, request: pb.ObjectRef, context: ServicerContext) -> pb.StatusReply:
        with self._driver.sessions.get(request.session) as session:
            session.release(request.id)
        return pb.StatusReply()


class PreparedModelService(_ObjectService):
    def executeSynchronously(
        self, request: pb.ExecuteRequest, context: ServicerContext
    ) -> pb.ExecutionReply:
        return self._execute(request, _plain_config(request), context)

    def executeSynchronouslyWithConfig(
        self, request: pb.ExecuteWithConfigRequest, context: ServicerContext
    ) -> pb.ExecutionReply:
        return self._execute(request, request.config, context)

    def configureExecutionBurst(
        self, request: pb.ConfigureBurstRequest, context: ServicerContext
    ) -> pb.ConfigureBurstReply:
        model = request.prepared_model
        with self._driver.sessions.get(model.session) as session:
            burst = self._open_burst(
                session, model.id, request.id, not request.channel, deadline_of(request)
            )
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
        model, burst_id, deadline = (
            request.prepared_model,
            secrets.randbits(64),
            deadline_of(request),
        )
        with self._driver.sessions.get(model.session) as session:
            burst = self._open_burst(session, model.id, burst_id, True, deadline)
            # Also when the caller gives up, which cancels the execution.
            if not context.add_callback(lambda: session.release(burst_id)):
                session.release(burst_id)
            return wire.encode_result(burst.execute(invocation.SerializeToString(), deadline))

    def _open_burst(
        self, session: Session, model_id: int, burst_id: int, relay: bool, deadline: int | None
    ) -> Burst:
        burst = Burst(session.get(model_id, PreparedModel))
        try:
            burst.open(session.number, self._driver.feature_level >= CONFIG_LEVEL, relay, deadline)
        except BaseException:
            burst.close()
            raise
        session.add(burst_id, burst)
        return burst


class BurstService(_ObjectService):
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
            burst = session.get(request.burst.id, Burst)
            burst.release_memory(request.memory_identifier_token, wait=True)
        return pb.StatusReply()

    def cancel(self, request: pb.CancelRequest, context: ServicerContext) -> pb.StatusReply:
        with self._driver.sessions.get(request.burst.session) as session:
            burst = session.get(request.burst.id, Burst)
            burst.cancel(request.sequence)
            burst.settle(deadline_of(request))
        return pb.StatusReply()

    def _execute(
        self,
        request: pb.BurstExecuteRequest | pb.BurstExecuteWithConfigRequest,
        config: pb.ExecutionConfig,
    ) -> pb.ExecutionReply:
        if request.mode not in (pb.RUN, pb.RUN_ALONE, pb.COLLECT):
            raise InvalidArgumentError(f"{request.mode} is no ExecutionMode")
        invocation = pb.Invocation(
            request=request.request,
            memory_identifier_tokens=request.memory_identifier_tokens,
            config=config,
        ).SerializeToString()
        with self._driver.sessions.get(request.burst.session) as session:
            burst = session.get(request.burst.id, Burst)
            result = burst.execute(invocation, deadline_of(request), request.sequence, request.mode)
        return wire.encode_result(result)


def _plain_config(request: pb.ExecuteRequest | pb.BurstExecuteRequest) -> pb.ExecutionConfig:
    return pb.ExecutionConfig(
        measure_timing=request.measure_timing,
        loop_timeout_duration_ns=wire.loop_timeout_of(request),
    )
