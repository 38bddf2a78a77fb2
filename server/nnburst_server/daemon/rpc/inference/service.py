"""GRPCInferenceService."""

import logging
from collections.abc import Callable
from typing import Any

import grpc
from grpc import ServicerContext

from nnburst_shared import __version__
from nnburst_shared.contract import errors, wire
from nnburst_shared.contract.errors import (
    DeviceUnavailableError,
    Error,
    ErrorStatus,
    InvalidArgumentError,
)
from nnburst_shared.contract.types import Interface
from nnburst_shared.system.clock import deadline_after

from ...driver import Driver
from . import messages
from . import open_inference_pb2 as pb
from .messages import VERSION, parameter
from .regions import RegisteredRegion
from .runner import InferenceRunner, SequenceStep

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_STATES = {"ready": "READY", "loading": "LOADING", "failed": "UNAVAILABLE"}
_CODES = {
    ErrorStatus.INVALID_ARGUMENT: grpc.StatusCode.INVALID_ARGUMENT,
    ErrorStatus.MISSED_DEADLINE_TRANSIENT: grpc.StatusCode.DEADLINE_EXCEEDED,
    ErrorStatus.MISSED_DEADLINE_PERSISTENT: grpc.StatusCode.DEADLINE_EXCEEDED,
    ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ErrorStatus.DEVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    ErrorStatus.DEAD_OBJECT: grpc.StatusCode.UNAVAILABLE,
}
_log = logging.getLogger(__name__)


class _NotFoundError(Error):
    pass


class InferenceService:
    """Over TCP, where `is_local` is false, it offers no shared memory and reveals no path."""

    def __init__(self, driver: Driver, runner: InferenceRunner, is_local: bool) -> None:
        self._driver = driver
        self._runner = runner
        self._is_local = is_local

    def handler(self, method: str) -> Callable[[Any, ServicerContext], Any] | None:
        if method.startswith("SystemSharedMemory") and not self._is_local:
            return None

        def handle(request: Any, context: ServicerContext) -> Any:
            try:
                return getattr(self, method)(request, context)
            except Exception as exception:
                if not isinstance(exception, Error):
                    _log.exception("%s failed", method)
                code, text = self._status(errors.from_exception(exception))
            return context.abort(code, text)

        return handle

    def is_ready(self, name: str | None = None) -> bool:
        """Whether the named model is ready, or without a name, whether all are."""
        served = self._driver.models.served
        states = [model.shown_state for n, (_, model) in served.copy().items() if name in (None, n)]
        is_there = (name is None or name in served) and not self._driver.stop_requested.is_set()
        return is_there and all(state == "ready" for state in states)

    def ServerLive(self, request: Any, context: ServicerContext) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    def ServerReady(self, request: Any, context: ServicerContext) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self.is_ready())

    def ModelReady(
        self, request: pb.ModelReadyRequest, context: ServicerContext
    ) -> pb.ModelReadyResponse:
        return pb.ModelReadyResponse(
            ready=request.version in ("", VERSION) and self.is_ready(request.name)
        )

    def ServerMetadata(self, request: Any, context: ServicerContext) -> pb.ServerMetadataResponse:
        extensions = ["model_repository", "sequence", *["system_shared_memory"] * self._is_local]
        return pb.ServerMetadataResponse(name="nnburst", version=__version__, extensions=extensions)

    def ModelMetadata(
        self, request: pb.ModelMetadataRequest, context: ServicerContext
    ) -> pb.ModelMetadataResponse:
        interface = self._interface(request.name, request.version, None, context)
        return pb.ModelMetadataResponse(
            name=request.name,
            versions=[VERSION],
            platform="nnburst",
            inputs=[messages.describe(spec) for spec in interface.inputs if not spec.optional],
            outputs=[messages.describe(spec) for spec in interface.outputs if not spec.optional],
        )

    def ModelInfer(
        self, request: pb.ModelInferRequest, context: ServicerContext
    ) -> pb.ModelInferResponse:
        name, given = request.model_name, request.parameters
        deadline = deadline_after((parameter(given, "timeout", int) or 0) / 1e6 or None)
        interface = self._interface(name, request.model_version, deadline, context)
        call = messages.decode_call(request, interface, self._region)
        if not interface.is_stateful:
            answers = self._runner.run(name, call, deadline, context)
        elif sequence := parameter(given, "sequence_id", int, str):
            ends = (bool(parameter(given, f"sequence_{end}", bool)) for end in ("start", "end"))
            answers = self._runner.run_step(
                name, call, SequenceStep(sequence, *ends), deadline, context
            )
        else:
            raise InvalidArgumentError(f"{name!r} has state, so a request needs a sequence_id")
        return messages.encode_answers(request, interface, answers)

    def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, context: ServicerContext
    ) -> pb.RepositoryIndexResponse:
        response = pb.RepositoryIndexResponse()
        for name, (_, model) in self._driver.models.served.copy().items():
            if (state := model.shown_state) == "ready" or not request.ready:
                reason = self._text(model.error or "") if state == "failed" else ""
                response.models.add(
                    name=wire.encode_text(name),
                    version=VERSION,
                    state=_STATES[state],
                    reason=reason,
                )
        return response

    def SystemSharedMemoryRegister(
        self, request: pb.SystemSharedMemoryRegisterRequest, context: ServicerContext
    ) -> pb.SystemSharedMemoryRegisterResponse:
        self._runner.regions.register(request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    def SystemSharedMemoryUnregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest, context: ServicerContext
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._runner.regions.unregister(request.name)
        self._runner.tidy()
        return pb.SystemSharedMemoryUnregisterResponse()

    def SystemSharedMemoryStatus(
        self, request: pb.SystemSharedMemoryStatusRequest, context: ServicerContext
    ) -> pb.SystemSharedMemoryStatusResponse:
        regions, status = self._runner.regions, pb.SystemSharedMemoryStatusResponse
        found = {request.name: regions.get(request.name)} if request.name else regions.all()
        return status(
            regions={
                name: status.RegionStatus(name=name, key=r.key, offset=r.offset, byte_size=r.size)
                for name, r in found.items()
            }
        )

    def CudaSharedMemoryUnregister(
        self, request: Any, context: ServicerContext
    ) -> pb.CudaSharedMemoryUnregisterResponse:
        return pb.CudaSharedMemoryUnregisterResponse()

    def _interface(
        self, name: str, version: str, deadline: int | None, context: ServicerContext
    ) -> Interface:
        served = self._driver.models.served
        if name not in served or version not in ("", VERSION):
            known = ", ".join(map(repr, served)) or "none"
            raise _NotFoundError(
                f"no model {name!r} of version {version or VERSION!r} is served (served: {known})"
            )
        if replica := served[name][1].replica:
            return replica.interface
        try:
            return self._runner.interface(name, deadline, context)
        except InvalidArgumentError as error:  # The model's fault, and not the request's.
            raise DeviceUnavailableError(f"{name!r} is not ready: {error}") from None

    def _region(self, name: str) -> RegisteredRegion:
        if not self._is_local:
            raise InvalidArgumentError("there is no shared memory over TCP; send tensors inline")
        return self._runner.regions.get(name)

    def _status(self, error: Error) -> tuple[grpc.StatusCode, str]:
        is_missing = isinstance(error, _NotFoundError)
        code = grpc.StatusCode.NOT_FOUND if is_missing else _CODES.get(error.status)
        return code or grpc.StatusCode.INTERNAL, self._text(error)[:1024]

    def _text(self, message: object) -> str:
        text = str(message)
        for name, (source, _) in (
            () if self._is_local else self._driver.models.served.copy().items()
        ):
            text = text.replace(source.label, repr(name)).replace(source.path, name)
        return wire.encode_text(text)
