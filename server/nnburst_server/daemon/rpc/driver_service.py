"""IDriver: sessions, status and stopping."""

from grpc import ServicerContext

from nnburst_shared import __version__
from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import DeadObjectError, InvalidArgumentError
from nnburst_shared.proto import hal_pb2 as pb

from ..monitoring import status
from .publishing import PublishingService

_DEFAULT_LEASE_NS = 60 * 10**9


class DriverService(PublishingService):
    def openSession(
        self, request: pb.OpenSessionRequest, context: ServicerContext
    ) -> pb.OpenSessionReply:
        lease = request.lease_ns if request.HasField("lease_ns") else -1
        if lease < -1:
            raise InvalidArgumentError(f"a lease is -1 or more, not {lease}")
        lease = _DEFAULT_LEASE_NS if lease == -1 else min(lease, limits.LEASE_NS)
        return pb.OpenSessionReply(
            session=self._driver.sessions.open(lease / 1e9).secret,
            lease_ns=lease,
            devices=[device.name for device in self._driver.devices.all],
            version=__version__,
            lifeline=self._driver.lifelines.path,
            private_socket=self._driver.private_socket,
            # Its names would be lost with its address, so it gives no client a reason to ask.
            lowered_limits={} if self._driver.names.has_published else self._driver.lowered_limits,
        )

    def renewSession(self, request: pb.SessionRef, context: ServicerContext) -> pb.StatusReply:
        with self._driver.sessions.get(request.session):
            return pb.StatusReply()

    def closeSession(self, request: pb.SessionRef, context: ServicerContext) -> pb.StatusReply:
        self._driver.sessions.close(self._driver.sessions.get(request.session))
        return pb.StatusReply()

    def getDriverStatus(self, request: pb.Empty, context: ServicerContext) -> pb.DriverStatus:
        return status.describe(self._driver)

    def getBuilding(
        self, request: pb.BuildingRequest, context: ServicerContext
    ) -> pb.BuildingReply:
        return status.describe_building(self._driver, set(request.identities))

    def vacateAddress(self, request: pb.Empty, context: ServicerContext) -> pb.StatusReply:
        if not self._driver.lowered_limits:
            raise InvalidArgumentError("only a driver with lowered limits gives up its address")
        if self._driver.names.has_published:
            raise DeadObjectError("the driver has published names, so it keeps its address")
        self._driver.address.release()
        return pb.StatusReply()

    def stop(self, request: pb.Empty, context: ServicerContext) -> pb.StatusReply:
        context.add_callback(self._driver.stop_requested.set)
        return pb.StatusReply()
