"""What the services of a session's objects have in common."""

from grpc import ServicerContext

from nnburst_shared.contract import errors
from nnburst_shared.proto import hal_pb2 as pb

from ..clients.burst import BurstHandle
from ..clients.executions import FencedRun, StoredExecution
from ..clients.fences import Outcome
from ..clients.prepared_model import PreparedModelHandle
from ..clients.sessions import Session
from ..driver import Driver
from .fields import deadline_of, duration_of


class ObjectService:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def release(self, request: pb.ObjectRef, context: ServicerContext) -> pb.StatusReply:
        with self._driver.sessions.get(request.session) as session:
            session.release(request.id)
        return pb.StatusReply()


class ExecutingService(ObjectService):
    """For objects that run requests. Requests pass through unread, since workers validate them."""

    def reset(self, request: pb.ResetRequest, context: ServicerContext) -> pb.StatusReply:
        with self._driver.sessions.get(request.object.session) as session:
            burst = session.find(request.object.id, BurstHandle)
            found = burst or session.get(request.object.id, PreparedModelHandle)
            found.reset(deadline_of(request))
        return pb.StatusReply()

    def _run_fenced(
        self, session: Session, execution: StoredExecution, fencing: pb.Fencing
    ) -> pb.FenceReply:
        deadline, duration, fences = deadline_of(fencing), duration_of(fencing), self._driver.fences
        awaited = [fences.get(name) for name in set(fencing.wait_for)]
        run = FencedRun(execution, awaited, deadline, duration)
        fence = fences.create(is_of_execution=True)
        try:
            session.add(fencing.id, fence)
            run.start(session, fence)
        except Exception as exception:
            fence.resolve(Outcome(errors.from_exception(exception)))
            session.release(fencing.id)
            raise
        return pb.FenceReply(name=fence.name)
