"""IDevice: what a device is, and preparing models on it."""

import json
import os

from grpc import ServicerContext

from nnburst_shared import __version__, limits, wire
from nnburst_shared.errors import InvalidArgumentError
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.types import FEATURE_LEVELS, Pool, PrepareOptions
from nnburst_shared.validation import check_hints

from ..backends import DeviceInfo
from .driver import Driver
from .fields import deadline_of
from .loaded_model import ModelKey
from .objects import PreparedModel
from .sources import Source, Upload

_OPERAND_TYPES = range(15)  # All but SUBGRAPH.


class DeviceService:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def getInterfaceVersion(
        self, request: pb.DeviceRef, context: ServicerContext
    ) -> pb.InterfaceVersionReply:
        self._device(request)
        version = FEATURE_LEVELS.index(self._driver.feature_level) + 1
        return pb.InterfaceVersionReply(version=version)

    def getVersionString(
        self, request: pb.DeviceRef, context: ServicerContext
    ) -> pb.VersionStringReply:
        self._device(request)
        return pb.VersionStringReply(version=f"nnburst {__version__}")

    def getType(self, request: pb.DeviceRef, context: ServicerContext) -> pb.TypeReply:
        return pb.TypeReply(type=pb.DeviceType.ValueType(self._device(request).type))

    def getCapabilities(
        self, request: pb.DeviceRef, context: ServicerContext
    ) -> pb.CapabilitiesReply:
        self._device(request)
        # Speed depends on the model far more than on the operand type, so none is claimed.
        as_cpu = pb.PerformanceInfo(exec_time=1, power_usage=1)
        return pb.CapabilitiesReply(
            capabilities=pb.Capabilities(
                relaxed_float32_to_float16_performance_scalar=as_cpu,
                relaxed_float32_to_float16_performance_tensor=as_cpu,
                operand_performance=[
                    pb.OperandPerformance(type=kind, info=as_cpu) for kind in _OPERAND_TYPES
                ],
                if_performance=as_cpu,
                while_performance=as_cpu,
            )
        )

    def prepareModel(
        self, request: pb.PrepareModelRequest, context: ServicerContext
    ) -> pb.PrepareModelReply:
        config = pb.PrepareModelConfig(
            preference=request.preference,
            priority=request.priority,
            deadline_ns=deadline_of(request),
        )
        with_config = pb.PrepareModelWithConfigRequest(
            device=request.device, id=request.id, model=request.model, config=config
        )
        return self.prepareModelWithConfig(with_config, context)

    def prepareModelWithConfig(
        self, request: pb.PrepareModelWithConfigRequest, context: ServicerContext
    ) -> pb.PrepareModelReply:
        models, file = self._driver.models, request.model.file
        with self._driver.sessions.get(request.device.session) as session:
            device = self._driver.devices.named(request.device.name)
            options = _decode_options(file.options, request.config)
            deadline = deadline_of(request.config)
            source, digest = self._decode_source(file)
            instance = models.acquire(
                ModelKey(digest, device, options), source, deadline, context.is_active
            )
            session.add(request.id, PreparedModel(models, instance))
        return pb.PrepareModelReply(
            inputs=map(wire.encode_spec, instance.interface.inputs),
            outputs=map(wire.encode_spec, instance.interface.outputs),
            digest=digest,
            is_stateful=instance.interface.is_stateful,
        )

    def _device(self, reference: pb.DeviceRef) -> DeviceInfo:
        with self._driver.sessions.get(reference.session):
            return self._driver.devices.named(reference.name)

    def _decode_source(self, file: pb.ModelFile) -> tuple[Source, bytes]:
        match file.WhichOneof("source"):
            case "served_name":
                source, digest = self._driver.models.find_served(file.served_name)
                return source, file.digest or digest
            case "content":
                source = Upload(Pool(file.content.name, file.content.size))
            case "path" if os.path.isabs(file.path):
                source = Source(os.fsdecode(file.path))
            case _:
                raise InvalidArgumentError("a model needs an absolute path, content or a name")
        # A digest that the client names is checked only if the model has to be loaded.
        return source, file.digest or source.identify().digest


def _decode_options(given: pb.EngineOptions, config: pb.PrepareModelConfig) -> PrepareOptions:
    if config.preference not in pb.ExecutionPreference.values():
        raise InvalidArgumentError(f"a preference is 0, 1 or 2, not {config.preference}")
    if config.priority not in pb.Priority.values():
        raise InvalidArgumentError(f"a priority is 0, 1 or 2, not {config.priority}")
    if not 0 <= given.threads <= limits.THREADS:
        raise InvalidArgumentError(f"threads must be 1 to {limits.THREADS}, not {given.threads}")
    if not 0 <= given.max_batch <= limits.BATCH_ROWS:
        raise InvalidArgumentError(
            f"max_batch must be 1 to {limits.BATCH_ROWS}, not {given.max_batch}"
        )
    try:
        engine_options = json.loads(given.options_json or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"the options are not JSON: {error}") from None
    if not isinstance(engine_options, dict):
        raise InvalidArgumentError("the options must map names to values")
    hints = wire.decode_hints(config.compilation_hints)
    prefixes = wire.decode_prefixes(config.extension_name_to_prefix)
    check_hints(hints, prefixes)
    canonical = json.dumps(engine_options, sort_keys=True) if engine_options else ""
    return PrepareOptions(
        given.threads, canonical, given.signature, hints, prefixes, given.max_batch or 1
    )
