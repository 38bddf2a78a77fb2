"""IFence."""

from concurrent.futures import Future

from grpc import ServicerContext

from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import GeneralFailureError, InvalidArgumentError
from nnburst_shared.proto import hal_pb2 as pb

from ..clients.fences import Outcome, await_fences
from .fields import deadline_of
from .object_service import ObjectService


class FenceService(ObjectService):
    def create(self, request: pb.ObjectRef, context: ServicerContext) -> pb.FenceReply:
        with self._driver.sessions.get(request.session) as session:
            session.add(request.id, fence := self._driver.fences.create())
        return pb.FenceReply(name=fence.name)

    def signal(self, request: pb.SignalRequest, context: ServicerContext) -> pb.StatusReply:
        if (fence := self._driver.fences.get(request.name)).is_of_execution:
            raise InvalidArgumentError("only the driver signals the fence of an execution")
        error = GeneralFailureError(request.error[:1024]) if request.HasField("error") else None
        fence.resolve(Outcome(error))
        return pb.StatusReply()

    def wait(self, request: pb.FenceRef, context: ServicerContext) -> pb.FenceStateReply:
        fence = self._driver.fences.get(request.name)
        if not fence.outcome.done():
            given_up: Future[None] = Future()
            if not context.add_callback(lambda: given_up.set_result(None)):
                given_up.set_result(None)
            await_fences([fence], deadline_of(request), given_up)
        return _encode(fence.outcome.result())

    def getExecutionInfo(
        self, request: pb.FenceRef, context: ServicerContext
    ) -> pb.FenceStateReply:
        if not (outcome := self._driver.fences.get(request.name).outcome).done():
            raise GeneralFailureError("the fence is still pending")
        return _encode(outcome.result())


def _encode(outcome: Outcome) -> pb.FenceStateReply:
    return pb.FenceStateReply(
        outcome=wire.encode_status(outcome.error) if outcome.error else None,
        timing_launched=pb.Timing(**outcome.timing_launched._asdict()),
        timing_fenced=pb.Timing(**outcome.timing_fenced._asdict()),
    )
