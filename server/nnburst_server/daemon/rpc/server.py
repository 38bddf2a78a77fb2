"""The gRPC servers: which methods exist where, and how the HAL's errors travel."""

import logging
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import grpc
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection, reflection_pb2

from nnburst_shared.contract import errors, limits, wire
from nnburst_shared.contract.errors import DeadObjectError, DeviceUnavailableError, Error
from nnburst_shared.contract.serve_options import HostAndPort
from nnburst_shared.contract.types import CONFIG_LEVEL
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.address import grpc_target

from ..driver import Driver
from . import bodies, lanes
from .buffer_service import BufferService
from .burst_service import BurstService
from .device_service import DeviceService
from .driver_service import DriverService
from .execution_service import ExecutionService
from .fence_service import FenceService
from .grpc_methods import Method, Methods
from .inference import health, service
from .inference.runner import InferenceRunner
from .network import Guard, TokenCheck, cannot_listen
from .prepared_model_service import PreparedModelService
from .shares import Share

_QUIET_SECONDS = 0.05
_OPTIONS = {
    "grpc.max_receive_message_length": limits.INLINE_TENSOR_BYTES,
    "grpc.per_message_decompression": 0,  # gRPC would fill a GiB for each message past the limit.
    "grpc.so_reuseport": 0,  # Or a second driver would silently share the port.
    "grpc.server_handshake_timeout_ms": 10_000,  # A silent connection gives its place up.
    # Or gRPC would drop calls, without a reason, when a thousand come at once.
    "grpc.server.max_pending_requests": limits.WAITING_CALLS,
    "grpc.server.max_pending_requests_hard_limit": 2 * limits.WAITING_CALLS,
}
_MESSAGE = bodies.Limit("bytes in a message", limits.MESSAGE_BYTES)
_HAL_SERVICES = {
    "IDriver": DriverService,
    "IDevice": DeviceService,
    "IPreparedModel": PreparedModelService,
    "IBurst": BurstService,
    "IExecution": ExecutionService,
    "IBuffer": BufferService,
    "IFence": FenceService,
}
_REFLECTION: Any = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
_OF_CONFIG_LEVEL = re.compile(r"WithConfig$|\.createReusableExecution$|\.IExecution\.")
_log = logging.getLogger(__name__)


class _Server(Protocol):
    def stop(self, grace: float, /) -> threading.Event: ...


class Servers:
    def __init__(self, driver: Driver, runner: InferenceRunner, ports: int) -> None:
        """`ports` is the number of TCP ports for the Open Inference Protocol."""
        self._driver = driver
        self._runner = runner
        self._threads = lanes.Threads()
        self._local, self._remote = Share(), Share(max(1, ports))
        self._servers: list[_Server] = []
        self._health: list[health.HealthService] = []
        self._stopped: list[threading.Event] = []
        self._open_calls: set[object] = set()

    def start_local(self, path: str, is_default: bool) -> None:
        driver, hal_services = self._driver, {}
        has_all = driver.feature_level >= CONFIG_LEVEL
        for name, kind in _HAL_SERVICES.items():
            descriptor, implementation = pb.DESCRIPTOR.services_by_name[name], kind(driver)
            hal_services[descriptor] = {
                method.name: _with_hal_errors(
                    getattr(implementation, method.name), GetMessageClass(method.output_type)
                )
                for method in descriptor.methods
                if has_all or not _OF_CONFIG_LEVEL.search(method.full_name)
            }
        server = self._grpc_server(self._local, hal_services)
        # gRPC deletes the path that it bound as it stops. By then the default address may be
        # another driver's, so gRPC gets another name for it.
        bound = f"{path.removesuffix('sock')}new" if is_default else path
        previous = os.umask(0o177)  # So that no other user can ever connect.
        try:
            for socket_path in driver.private_socket, bound:
                server.add_insecure_port(grpc_target(socket_path))
            os.rename(bound, path)
        except (OSError, RuntimeError) as error:
            raise DeviceUnavailableError(f"cannot listen on {path!r}: {error}") from None
        finally:
            os.umask(previous)
        server.start()
        self._servers.append(server)

    def start_remote(self, address: HostAndPort, guard: Guard) -> None:
        credentials = guard.grpc_credentials
        server = self._grpc_server(self._remote, {}, guard.token)
        try:
            if credentials:
                port = server.add_secure_port(str(address), credentials)
            else:
                port = server.add_insecure_port(str(address))
        except RuntimeError:
            raise cannot_listen(address) from None
        self._driver.listen_address = str(address._replace(port=port))
        server.start()
        self._servers.append(server)

    def start_http(self, address: HostAndPort, guard: Guard) -> None:
        from .inference.http_server import HttpServer  # Slow to import.

        inference = service.InferenceService(self._driver, self._runner, self._remote)
        server = HttpServer(inference, guard, self._counting, self._threads, self._remote)
        self._servers.append(server.port)
        try:
            self._driver.http_address = str(server.port.start(address))
        except OSError:
            raise cannot_listen(address) from None

    def start_metrics(self, address: HostAndPort) -> None:
        from .metrics_server import MetricsServer  # Slow to import.

        server = MetricsServer(self._driver, self._threads)
        self._driver.metrics_address = str(server.start(address))

    def wake_watchers(self) -> None:
        for checks in self._health:
            checks.wake_watchers()

    def refuse_new_calls(self, grace_seconds: float) -> None:
        """Calls that are under way have `grace_seconds` to end."""
        self.wake_watchers()
        self._stopped = [server.stop(grace_seconds) for server in self._servers]

    def join(self, seconds: float) -> bool:
        """Returns whether the servers have stopped within about `seconds`."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            was_quiet = not self._open_calls
            if all(stopped.wait(_QUIET_SECONDS) for stopped in self._stopped):
                return True
            # gRPC would wait for each idle client to answer its farewell, and nnburst's read none.
            if was_quiet and not self._open_calls:
                self.refuse_new_calls(0)
        return False

    @contextmanager
    def _counting(self) -> Iterator[None]:
        self._open_calls.add(call := object())
        try:
            yield
        finally:
            self._open_calls.discard(call)

    def _counted(self, method: Method) -> Method:
        def count(request: Any, context: grpc.ServicerContext) -> Any:
            self._open_calls.add(call := object())
            if not context.add_callback(partial(self._open_calls.discard, call)):
                self._open_calls.discard(call)
            return method(request, context)

        return count

    def _grpc_server(
        self, share: Share, hal_services: Mapping[Any, Mapping[str, Method]], token: str = ""
    ) -> grpc.Server:
        """Besides `hal_services` it has the Open Inference Protocol, health and reflection."""
        server = grpc.server(
            lanes.Lane(self._threads, "calls without the token", 1, is_vital=True),
            interceptors=[TokenCheck(token)] if token else None,
            options=[
                *_OPTIONS.items(),
                ("grpc.max_allowed_incoming_connections", share.connections),
            ],
        )
        inference = service.InferenceService(self._driver, self._runner, share)
        self._health.append(checks := health.HealthService(self._driver, inference))
        services: dict[Any, Mapping[str, Method | None]] = {
            **hal_services,
            service.DESCRIPTOR: {
                **{
                    method.name: inference.handler(method.name)
                    for method in service.DESCRIPTOR.methods
                },
                "ModelStreamInfer": partial(inference.stream, self._counting),
            },
            health.DESCRIPTOR: {"Check": checks.Check, "Watch": checks.Watch},
        }
        mirror = reflection.ReflectionServicer([s.full_name for s in (*services, _REFLECTION)])
        services[_REFLECTION] = {"ServerReflectionInfo": mirror.ServerReflectionInfo}
        methods = Methods(self._threads, share)
        for descriptor, behaviours in services.items():
            limit = bodies.REQUEST if descriptor is service.DESCRIPTOR else _MESSAGE
            handlers = {
                method.name: methods.handler(
                    method,
                    behaviour if method.client_streaming else self._counted(behaviour),
                    limit,
                )
                for method in descriptor.methods
                if (behaviour := behaviours.get(method.name))
            }
            server.add_registered_method_handlers(descriptor.full_name, handlers)
        return server


def _with_hal_errors(method: Method, reply_type: Any) -> Method:
    def handle(request: Any, context: grpc.ServicerContext) -> Any:
        try:
            return method(request, context)
        except DeadObjectError as dead:
            context.set_code(
                grpc.StatusCode.ABORTED if dead.was_running else grpc.StatusCode.UNAVAILABLE
            )
            context.set_details(wire.encode_text(str(dead))[:1024])  # Metadata is limited.
            return reply_type()
        except Exception as exception:
            if not isinstance(exception, Error):
                _log.exception("%s failed", method.__name__)
            if reply_type is pb.DriverStatus:  # It has no field for an error.
                raise
            # In a variable, the error would make a cycle with this frame, and keep its burst open.
            if reply_type is pb.ExecutionReply:
                return wire.encode_failure(errors.from_exception(exception))
            return reply_type(status=wire.encode_status(errors.from_exception(exception)))

    return handle
