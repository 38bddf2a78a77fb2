"""The gRPC servers: which methods exist where, and how the HAL's errors travel."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Protocol

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection

from nnburst_shared.contract import errors, limits, wire
from nnburst_shared.contract.errors import DeadObjectError, DeviceUnavailableError, Error
from nnburst_shared.contract.serve_options import HostAndPort
from nnburst_shared.contract.types import CONFIG_LEVEL
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.address import grpc_target

from ..driver import Driver
from .buffer_service import BufferService
from .burst_service import BurstService
from .device_service import DeviceService
from .driver_service import DriverService
from .execution_service import ExecutionService
from .fence_service import FenceService
from .inference import health, service
from .inference.runner import InferenceRunner
from .network import REMOTE_CALLS, Guard, TokenCheck, cannot_listen
from .prepared_model_service import PreparedModelService

# A call holds a thread while it waits for a worker. Threads start only when needed.
_THREADS = 1024
_QUIET_SECONDS = 0.05
_OPTIONS = [
    ("grpc.max_receive_message_length", limits.INLINE_TENSOR_BYTES),
    ("grpc.so_reuseport", 0),  # Or a second driver would silently share the port.
]
_HAL_SERVICES = {
    "IDriver": DriverService,
    "IDevice": DeviceService,
    "IPreparedModel": PreparedModelService,
    "IBurst": BurstService,
    "IExecution": ExecutionService,
    "IBuffer": BufferService,
    "IFence": FenceService,
}
_OF_CONFIG_LEVEL = re.compile(r"WithConfig$|\.createReusableExecution$|\.IExecution\.")
_log = logging.getLogger(__name__)

_Method = Callable[[Any, grpc.ServicerContext], Any]


class _Server(Protocol):
    def stop(self, grace: float, /) -> threading.Event: ...


class Servers:
    def __init__(self, driver: Driver, runner: InferenceRunner) -> None:
        self._driver = driver
        self._runner = runner
        self._servers: list[_Server] = []
        self._stopped: list[threading.Event] = []
        self._open_calls: set[object] = set()

    def start_local(self, path: str, is_default: bool) -> None:
        driver = self._driver
        server = grpc.server(ThreadPoolExecutor(_THREADS, "rpc"), options=_OPTIONS)
        descriptors = [pb.DESCRIPTOR.services_by_name[name] for name in _HAL_SERVICES]
        has_all = driver.feature_level >= CONFIG_LEVEL
        for descriptor in descriptors:
            implementation = _HAL_SERVICES[descriptor.name](driver)
            handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
                method.name: _hal_handler(
                    self._counted(getattr(implementation, method.name)),
                    GetMessageClass(method.input_type),
                    GetMessageClass(method.output_type),
                )
                for method in descriptor.methods
                if has_all or not _OF_CONFIG_LEVEL.search(method.full_name)
            }
            server.add_registered_method_handlers(descriptor.full_name, handlers)
        self._add_standard_services(server, descriptors)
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
        credentials, token = guard.grpc_credentials, guard.token
        server = grpc.server(
            ThreadPoolExecutor(REMOTE_CALLS, "remote"),
            interceptors=[TokenCheck(token)] if token else None,
            options=_OPTIONS,
        )
        self._add_standard_services(server, [])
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

        inference = service.InferenceService(self._driver, self._runner, is_local=False)
        self._servers.append(server := HttpServer(inference, guard, self._counting))
        self._driver.http_address = str(server.start(address))

    def refuse_new_calls(self, grace_seconds: float) -> None:
        """Calls that are under way have `grace_seconds` to end."""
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

    def _counted(self, method: _Method) -> _Method:
        @wraps(method)
        def count(request: Any, context: grpc.ServicerContext) -> Any:
            self._open_calls.add(call := object())
            if not context.add_callback(partial(self._open_calls.discard, call)):
                self._open_calls.discard(call)
            return method(request, context)

        return count

    def _add_standard_services(self, server: grpc.Server, hal_services: list[Any]) -> None:
        """Adds the Open Inference Protocol, health and reflection."""
        driver = self._driver
        inference = service.InferenceService(driver, self._runner, is_local=bool(hal_services))
        checks = health.HealthService(driver, inference)
        methods = {
            method.name: inference.handler(method.name) for method in service.DESCRIPTOR.methods
        }
        methods["ModelStreamInfer"] = partial(inference.stream, self._counting)
        self._add(server, service.DESCRIPTOR, methods)
        self._add(server, health.DESCRIPTOR, {"Check": checks.Check, "Watch": checks.Watch})
        names = [s.full_name for s in (*hal_services, service.DESCRIPTOR, health.DESCRIPTOR)]
        reflection.enable_server_reflection([*names, reflection.SERVICE_NAME], server)

    def _add(
        self, server: grpc.Server, descriptor: Any, methods: Mapping[str, _Method | None]
    ) -> None:
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for method in descriptor.methods:
            if behaviour := methods.get(method.name):
                kind: Any = grpc.unary_unary_rpc_method_handler
                if method.client_streaming:
                    kind = grpc.stream_stream_rpc_method_handler
                elif method.server_streaming:
                    kind = grpc.unary_stream_rpc_method_handler
                handlers[method.name] = kind(
                    behaviour if method.client_streaming else self._counted(behaviour),
                    GetMessageClass(method.input_type).FromString,
                    GetMessageClass(method.output_type).SerializeToString,
                )
        server.add_registered_method_handlers(descriptor.full_name, handlers)


def _hal_handler(
    method: _Method, request_type: Any, reply_type: Any
) -> "grpc.RpcMethodHandler[Any, Any]":
    def handle(request: bytes, context: grpc.ServicerContext) -> Any:
        if len(request) > limits.MESSAGE_BYTES:
            excess = errors.past_limit("bytes in a message", len(request), limits.MESSAGE_BYTES)
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(excess))
        try:
            return method(request_type.FromString(request), context)
        except DecodeError:
            context.abort(grpc.StatusCode.INTERNAL, f"the message is no {request_type.__name__}")
        except DeadObjectError as dead:
            context.set_code(
                grpc.StatusCode.ABORTED if dead.was_running else grpc.StatusCode.UNAVAILABLE
            )
            context.set_details(wire.encode_text(str(dead))[:1024])  # Metadata is limited.
            return reply_type()
        except Exception as exception:
            if not isinstance(exception, Error):
                _log.exception("%s failed", method.__name__)
            # In a variable, the error would make a cycle with this frame, and keep its burst open.
            if reply_type is pb.ExecutionReply:
                return wire.encode_failure(errors.from_exception(exception))
            return reply_type(status=wire.encode_status(errors.from_exception(exception)))

    return grpc.unary_unary_rpc_method_handler(handle, None, reply_type.SerializeToString)
