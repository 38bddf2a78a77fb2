"""IBurst."""

from grpc import ServicerContext

from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.validation import check_token
from nnburst_shared.proto import hal_pb2 as pb

from ..clients.burst import BurstHandle
from .fields import config_of, deadline_of
from .object_service import ExecutingService


class BurstService(ExecutingService):
    def executeSynchronously(
        self,
        request: pb.BurstExecuteRequest | pb.BurstExecuteWithConfigRequest,
        context: ServicerContext,
    ) -> pb.ExecutionReply:
        if request.mode not in pb.ExecutionMode.values():
            raise InvalidArgumentError(f"{request.mode} is no ExecutionMode")
        invocation = pb.Invocation(
            request=request.request,
            memory_identifier_tokens=request.memory_identifier_tokens,
            config=config_of(request),
        ).SerializeToString()
        with self._driver.sessions.get(request.burst.session) as session:
            burst = session.get(request.burst.id, BurstHandle)
            if request.cancel_first:
                burst.give_up(request.cancel_first)
            result = burst.execute(invocation, deadline_of(request), request.sequence, request.mode)
        return wire.encode_result(result, burst.version)

    executeSynchronouslyWithConfig = executeSynchronously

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
            burst.give_up(request.sequence)
            burst.wait_until_released(deadline_of(request))
        return pb.StatusReply()
