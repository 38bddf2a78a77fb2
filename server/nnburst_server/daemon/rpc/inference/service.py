"""The Open Inference Protocol's methods. gRPC and HTTP both call these."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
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
    NameChangedError,
)
from nnburst_shared.contract.types import Interface
from nnburst_shared.system.clock import deadline_after

from ....statistics.counters import Counters
from ...catalogue.entries import Entry
from ...catalogue.versions import describe_options
from ...driver import Driver
from ...monitoring.rows import rows
from ..shares import Share
from . import descriptions, messages
from . import open_inference_pb2 as pb
from .messages import Answer, parameter
from .regions import RegisteredRegion
from .requesters import PendingRequest, Requester
from .runner import InferenceRunner, SequenceStep

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_STATES = {"ready": "READY", "loading": "LOADING", "failed": "UNAVAILABLE", "unloaded": "READY"}
_EXTENSIONS = "model_repository", "model_configuration", "sequence", "statistics"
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
    """Over TCP it offers no shared memory and reveals no path."""

    def __init__(self, driver: Driver, runner: InferenceRunner, share: Share) -> None:
        self._driver = driver
        self._runner = runner
        self._share = share
        self._is_local = share.is_local

    def handler(self, method: str) -> Callable[[Any, ServicerContext], Any] | None:
        if method.startswith("SystemSharedMemory") and not self._is_local:
            return None

        def handle(request: Any, context: ServicerContext) -> Any:
            try:
                return getattr(self, method)(request, context)
            except Exception as exception:
                code, text = self.failure(exception)
            return context.abort(code, text)

        return handle

    def stream(
        self,
        counting: Callable[[], AbstractContextManager[None]],
        requests: Iterable[pb.ModelInferRequest],
        context: ServicerContext,
    ) -> Iterator[pb.ModelStreamInferResponse]:
        """ModelStreamInfer. A driver that stops waits only for what is inside `counting`."""
        pending = PendingRequest()
        context.add_callback(lambda: pending.end())
        for request in requests:
            pending, response = PendingRequest(), pb.ModelStreamInferResponse()
            if not context.is_active():
                return
            try:
                with counting():
                    response.infer_response.CopyFrom(self.ModelInfer(request, pending))
            except Exception as exception:
                response.error_message = self.failure(exception)[1]
            pending.end()
            response.infer_response.id = request.id
            response.infer_response.parameters["triton_final_response"].bool_param = True
            yield response

    def failure(self, exception: Exception) -> tuple[grpc.StatusCode, str]:
        if not isinstance(exception, Error):
            _log.error("a request of the inference protocol failed", exc_info=exception)
        error = errors.from_exception(exception)
        is_missing = isinstance(error, _NotFoundError)
        code = grpc.StatusCode.NOT_FOUND if is_missing else _CODES.get(error.status)
        return code or grpc.StatusCode.INTERNAL, self._text(error)[:1024]

    def is_served(self, name: str, version: str = "") -> bool:
        entry = self._driver.names.entries.get(name)
        return bool(entry and _is_offered(entry, version))

    def entry(self, name: str, version: str) -> Entry:
        if (entry := self._driver.names.entries.get(name)) and _is_offered(entry, version):
            return entry
        known = ", ".join(f"{n!r} version {e.version.number}" for n, e in self._offered().items())
        asked = f"{name!r} of version {version!r}" if version else repr(name)
        raise _NotFoundError(f"no model {asked} is served (served: {known or 'none'})")

    def is_ready(self, name: str | None = None) -> bool:
        """Whether the named model is ready, or without a name, whether all are."""
        entries = self._driver.names.entries.copy()
        states = [_state(entry) for n, entry in entries.items() if name in (None, n)]
        is_up = not self._driver.stop_requested.is_set()
        is_there = is_up and (name is None or self.is_served(name))
        return is_there and all(state == "READY" for state in states)

    def interface(
        self, name: str, version: str, deadline: int | None, context: Requester
    ) -> Interface:
        with self._driver.models.changed:
            if known := self.entry(name, version).models[0].interface:
                return known
        try:
            return self._runner.interface(name, deadline, context)
        except InvalidArgumentError as error:  # The model's fault, and not the request's.
            raise DeviceUnavailableError(f"{name!r} is not ready: {error}") from None

    def ServerLive(self, request: Any, context: Requester) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    def ServerReady(self, request: Any, context: Requester) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self.is_ready())

    def ModelReady(
        self, request: pb.ModelReadyRequest, context: Requester
    ) -> pb.ModelReadyResponse:
        return pb.ModelReadyResponse(
            ready=self.is_served(request.name, request.version) and self.is_ready(request.name)
        )

    def ServerMetadata(self, request: Any, context: Requester) -> pb.ServerMetadataResponse:
        extensions = (
            *_EXTENSIONS,
            "system_shared_memory" if self._is_local else "binary_tensor_data",
        )
        return pb.ServerMetadataResponse(name="nnburst", version=__version__, extensions=extensions)

    def ModelMetadata(
        self, request: pb.ModelMetadataRequest, context: Requester
    ) -> pb.ModelMetadataResponse:
        interface = self.interface(request.name, request.version, None, context)
        return pb.ModelMetadataResponse(
            name=request.name,
            versions=[str(self.entry(request.name, "").version.number)],
            platform=descriptions.PLATFORM,
            inputs=[messages.describe(spec) for spec in interface.inputs if not spec.optional],
            outputs=[messages.describe(spec) for spec in interface.outputs if not spec.optional],
        )

    def ModelConfig(
        self, request: pb.ModelConfigRequest, context: Requester
    ) -> pb.ModelConfigResponse:
        interface = self.interface(request.name, request.version, None, context)
        key, source = self.entry(request.name, request.version).version.replicas[0]
        options = describe_options(key, source)
        if not self._is_local:
            options.pop("options", None)  # They may hold paths.
        config = descriptions.configuration(request.name, interface, key, options)
        return pb.ModelConfigResponse(config=config)

    def ModelStatistics(
        self, request: pb.ModelStatisticsRequest, context: Requester
    ) -> pb.ModelStatisticsResponse:
        self._driver.workers.refresh_reports()
        response = pb.ModelStatisticsResponse()
        with self._driver.models.changed:
            every = rows(self._driver)
            for name in [request.name] if request.name else self._offered():
                version = self.entry(name, request.version).version.number
                own = (row.counters for row in every if (row.name, row.version) == (name, version))
                response.model_stats.append(
                    descriptions.statistics(name, version, sum(own, Counters()))
                )
        return response

    def ModelInfer(
        self, request: pb.ModelInferRequest, context: Requester
    ) -> pb.ModelInferResponse:
        name, version = request.model_name, request.model_version
        deadline = deadline_after(
            (parameter(request.parameters, "timeout", int) or 0) / 1e6 or None
        )
        while True:
            interface = self.interface(name, version, deadline, context)
            try:
                answer = self._infer(request, interface, deadline, context)
            except NameChangedError:  # The request may fit the new version too.
                continue
            if version not in ("", str(answer.version)):
                raise _NotFoundError(f"version {version} of {name!r} has just been replaced")
            return messages.encode_answer(request, interface, answer)

    def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, context: Requester
    ) -> pb.RepositoryIndexResponse:
        response = pb.RepositoryIndexResponse()
        with self._driver.models.changed:
            for name, entry in self._offered().items():
                if (state := _state(entry)) == "READY" or not request.ready:
                    error = entry.models[0].error if state == "UNAVAILABLE" else None
                    version, reason = str(entry.version.number), self._text(error or "")
                    response.models.add(name=name, version=version, state=state, reason=reason)
        return response

    def SystemSharedMemoryRegister(
        self, request: pb.SystemSharedMemoryRegisterRequest, context: Requester
    ) -> pb.SystemSharedMemoryRegisterResponse:
        self._runner.regions.register(request.name, request.key, request.offset, request.byte_size)
        return pb.SystemSharedMemoryRegisterResponse()

    def SystemSharedMemoryUnregister(
        self, request: pb.SystemSharedMemoryUnregisterRequest, context: Requester
    ) -> pb.SystemSharedMemoryUnregisterResponse:
        self._runner.regions.unregister(request.name)
        self._runner.tidy()
        return pb.SystemSharedMemoryUnregisterResponse()

    def SystemSharedMemoryStatus(
        self, request: pb.SystemSharedMemoryStatusRequest, context: Requester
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
        self, request: Any, context: Requester
    ) -> pb.CudaSharedMemoryUnregisterResponse:
        return pb.CudaSharedMemoryUnregisterResponse()

    def _infer(
        self,
        request: pb.ModelInferRequest,
        interface: Interface,
        deadline: int | None,
        context: Requester,
    ) -> Answer:
        name, given = request.model_name, request.parameters
        call = messages.decode_call(request, interface, self._region)
        if not interface.is_stateful:
            return self._runner.run(call, deadline, context, self._share)
        if not (sequence := parameter(given, "sequence_id", int, str)):
            raise InvalidArgumentError(f"{name!r} has state, so a request needs a sequence_id")
        ends = (bool(parameter(given, f"sequence_{end}", bool)) for end in ("start", "end"))
        step = SequenceStep(sequence, *ends)
        return self._runner.run_step(call, step, deadline, context, self._share)

    def _offered(self) -> dict[str, Entry]:
        entries = self._driver.names.entries.copy()
        return {name: entry for name, entry in entries.items() if _is_offered(entry, "")}

    def _region(self, name: str) -> RegisteredRegion:
        if not self._is_local:
            raise InvalidArgumentError("there is no shared memory over TCP; send tensors inline")
        return self._runner.regions.get(name)

    def _text(self, message: object) -> str:
        text = str(message)
        for name, entry in () if self._is_local else self._offered().items():
            for source in filter(None, (entry.version.replicas[0].source, entry.version.origin)):
                text = text.replace(source.label, repr(name)).replace(source.path, name)
        return wire.encode_text(text)


def _is_offered(entry: Entry, version: str) -> bool:
    """A Python object's calls are pickles, so the protocol never reaches one."""
    return not entry.version.is_object and version in ("", str(entry.version.number))


def _state(entry: Entry) -> str:
    """A model that is unloaded, or is coming back from that, counts as ready."""
    states = (
        "READY"
        if model.interface and not model.error and model.shown_state == "loading"
        else _STATES.get(model.shown_state, "READY")
        for model in entry.models
    )
    return max(states, key=lambda state: state != "READY", default="UNAVAILABLE")
