"""The gRPC server: which methods exist at a feature level, and how errors travel."""

import logging
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from nnburst_shared import errors, limits, wire
from nnburst_shared.address import grpc_target
from nnburst_shared.errors import DeadObjectError, DeviceUnavailableError, Error
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.types import CONFIG_LEVEL

from .buffer_service import BufferService
from .device_service import DeviceService
from .driver import Driver
from .driver_service import DriverService
from .execution_services import BurstService, ExecutionService, PreparedModelService
from .fence_service import FenceService

# A call holds a thread while it waits for a worker. Threads start only when needed.
_THREADS = 1024
_OF_CONFIG_LEVEL = re.compile(r"WithConfig$|\.createReusableExecution$|\.IExecution\.")
_log = logging.getLogger(__name__)

_Method = Callable[[Any, grpc.ServicerContext], Any]


def start_server(driver: Driver, path: str) -> grpc.Server:
    server = grpc.server(
        ThreadPoolExecutor(_THREADS, "rpc"),
        options=[("grpc.max_receive_message_length", limits.MESSAGE_BYTES)],
    )
    services = {
        "IDriver": DriverService(driver),
        "IDevice": DeviceService(driver),
        "IPreparedModel": PreparedModelService(driver),
        "IBurst": BurstService(driver),
        "IExecution": ExecutionService(driver),
        "IBuffer": BufferService(driver),
        "IFence": FenceService(driver),
    }
    for name, service in services.items():
        descriptor = pb.DESCRIPTOR.services_by_name[name]
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            method.name: grpc.unary_unary_rpc_method_handler(
                _reporting_errors(
                    getattr(service, method.name), GetMessageClass(method.output_type)
                ),
                GetMessageClass(method.input_type).FromString,
                GetMessageClass(method.output_type).SerializeToString,
            )
            for method in descriptor.methods
            if driver.feature_level >= CONFIG_LEVEL or not _OF_CONFIG_LEVEL.search(method.full_name)
        }
        server.add_registered_method_handlers(descriptor.full_name, handlers)
    previous = os.umask(0o177)  # So that no other user can ever connect.
    try:
        server.add_insecure_port(grpc_target(path))
    except RuntimeError as error:
        raise DeviceUnavailableError(f"cannot listen on {path!r}: {error}") from None
    finally:
        os.umask(previous)
    server.start()
    return server


def _reporting_errors(method: _Method, reply_type: Callable[..., Any]) -> _Method:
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
            error = errors.from_exception(exception)
            if reply_type is pb.ExecutionReply:
                return wire.encode_failure(error)
            return reply_type(status=wire.encode_status(error))

    return handle
