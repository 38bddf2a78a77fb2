"""The gRPC servers: which methods exist where, and how the HAL's errors travel."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection

from nnburst_shared.contract import errors, limits, wire
from nnburst_shared.contract.errors import DeadObjectError, DeviceUnavailableError, Error
from nnburst_shared.contract.types import CONFIG_LEVEL
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.address import grpc_target

from ..driver import Driver
from .buffer_service import BufferService
from .device_service import DeviceService
from .driver_service import DriverService
from .execution_services import BurstService, ExecutionService, PreparedModelService
from .fence_service import FenceService
from .inference import health, service
from .inference.runner import InferenceRunner
from .network import Listener, TokenCheck

# A call holds a thread while it waits for a worker. Threads start only when needed.
_THREADS = 1024
_REMOTE_CALLS = 256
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


def start_local_server(driver: Driver, runner: InferenceRunner, path: str) -> grpc.Server:
    server = grpc.server(ThreadPoolExecutor(_THREADS, "rpc"), options=_OPTIONS)
    descriptors = [pb.DESCRIPTOR.services_by_name[name] for name in _HAL_SERVICES]
    for descriptor in descriptors:
        implementation = _HAL_SERVICES[descriptor.name](driver)
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            method.name: _hal_handler(
                getattr(implementation, method.name),
                GetMessageClass(method.input_type),
                GetMessageClass(method.output_type),
            )
            for method in descriptor.methods
            if driver.feature_level >= CONFIG_LEVEL or not _OF_CONFIG_LEVEL.search(method.full_name)
        }
        server.add_registered_method_handlers(descriptor.full_name, handlers)
    _add_standard_services(server, driver, runner, descriptors)
    previous = os.umask(0o177)  # So that no other user can ever connect.
    try:
        server.add_insecure_port(grpc_target(path))
    except RuntimeError as error:
        raise DeviceUnavailableError(f"cannot listen on {path!r}: {error}") from None
    finally:
        os.umask(previous)
    server.start()
    return server


def start_remote_server(driver: Driver, runner: InferenceRunner, listener: Listener) -> grpc.Server:
    address, credentials, token = listener
    server = grpc.server(
        ThreadPoolExecutor(_REMOTE_CALLS, "remote"),
        interceptors=[TokenCheck(token)] if token else None,
        options=_OPTIONS,
    )
    _add_standard_services(server, driver, runner, [])
    try:
        if credentials:
            port = server.add_secure_port(str(address), credentials)
        else:
            port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise DeviceUnavailableError(
            f"cannot listen on {address}: the port is in use, or the host is not this machine"
        ) from None
    driver.listen_address = str(address._replace(port=port))
    server.start()
    return server


def _add_standard_services(
    server: grpc.Server, driver: Driver, runner: InferenceRunner, hal_services: list[Any]
) -> None:
    """The Open Inference Protocol, health and reflection. Only the local server has the HAL's."""
    inference = service.InferenceService(driver, runner, is_local=bool(hal_services))
    checks = health.HealthService(driver, inference)
    _add(
        server,
        service.DESCRIPTOR,
        {m.name: inference.handler(m.name) for m in service.DESCRIPTOR.methods},
    )
    _add(server, health.DESCRIPTOR, {"Check": checks.Check, "Watch": checks.Watch})
    names = [found.full_name for found in (*hal_services, service.DESCRIPTOR, health.DESCRIPTOR)]
    reflection.enable_server_reflection([*names, reflection.SERVICE_NAME], server)


def _add(server: grpc.Server, descriptor: Any, methods: Mapping[str, _Method | None]) -> None:
    handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
    for method in descriptor.methods:
        if behaviour := methods.get(method.name):
            kind = (
                grpc.unary_stream_rpc_method_handler
                if method.server_streaming
                else grpc.unary_unary_rpc_method_handler
            )
            handlers[method.name] = kind(
                behaviour,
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
            error = errors.from_exception(exception)
            if reply_type is pb.ExecutionReply:
                return wire.encode_failure(error)
            return reply_type(status=wire.encode_status(error))

    return grpc.unary_unary_rpc_method_handler(handle, None, reply_type.SerializeToString)
