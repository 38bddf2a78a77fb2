"""IDevice: what a device is, and preparing models and buffers on it."""

import json
import logging
import math
import os
from pathlib import Path

import numpy as np
from grpc import ServicerContext

from nnburst_shared import __version__
from nnburst_shared.contract import wire
from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.contract.handshake import different_releases
from nnburst_shared.contract.types import FEATURE_LEVELS
from nnburst_shared.contract.validation import check_feature_level
from nnburst_shared.graph.types import DTYPES
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.clock import check_keep, deadline_after

from ... import control
from ...backends import DeviceInfo
from ..catalogue import cache
from ..catalogue.keyed_locks import KeyedLocks
from ..catalogue.loaded_model import Hold, Replica
from ..catalogue.object_sources import ObjectSource
from ..catalogue.sources import Source, upload
from ..catalogue.versions import ModelKey, describe_options
from ..clients.buffers import BufferHandle
from ..clients.prepared_model import PreparedModelHandle, SchedulingHints
from ..clients.sessions import Session
from ..driver import Driver
from .fields import deadline_of
from .preparation import (
    FileNotVisibleError,
    decode_options,
    decode_overlay,
    decode_scheduling,
    decode_source,
    store_option_data,
)

_LIFELINE_SECONDS = 0.1  # Another thread reads its first packet, which a call may overtake.
# Saving or reading a cache takes a whole model into memory, so clients take turns at it.
_caching = KeyedLocks()
_log = logging.getLogger(__name__)


class DeviceService:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def getInterfaceVersion(
        self, request: pb.DeviceRef, context: ServicerContext
    ) -> pb.InterfaceVersionReply:
        self._device(request)
        # Python clients compare the releases themselves, except up to 0.2.0. Those have a lifeline
        # and, unlike gRPC libraries, send no user-agent. Their `stop` does not come this way.
        lifeline = self._driver.sessions.get(request.session).lifeline_connected
        if not context.invocation_metadata() and lifeline.wait(_LIFELINE_SECONDS):
            raise different_releases("", __version__, self._driver.address.path)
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
        runs_graphs = self._device(request).runs_onnx
        # Speed depends on the model far more than on the operand type, so no gain is claimed.
        ratio = 1.0 if runs_graphs else float(np.finfo(np.float32).max)
        info = pb.PerformanceInfo(exec_time=ratio, power_usage=ratio)
        return pb.CapabilitiesReply(
            capabilities=pb.Capabilities(
                relaxed_float32_to_float16_performance_scalar=info,
                relaxed_float32_to_float16_performance_tensor=info,
                operand_performance=[
                    pb.OperandPerformance(type=kind, info=info) for kind in DTYPES if runs_graphs
                ],
                if_performance=info,
                while_performance=info,
            )
        )

    def getSupportedExtensions(
        self, request: pb.DeviceRef, context: ServicerContext
    ) -> pb.ExtensionsReply:
        return pb.ExtensionsReply(names=self._device(request).extensions)

    def getNumberOfCacheFilesNeeded(
        self, request: pb.DeviceRef, context: ServicerContext
    ) -> pb.CacheFileCountReply:
        self._device(request)
        count = cache.FILES_OF_EACH_KIND
        return pb.CacheFileCountReply(num_model_cache=count, num_data_cache=count)

    def getSupportedOperations(
        self, request: pb.SupportedOperationsRequest, context: ServicerContext
    ) -> pb.SupportedOperationsReply:
        driver, device = self._driver, self._device(request.device)
        if request.model.HasField("file"):
            request.model.file.ClearField("stamp")  # This reply cannot ask for the content.
        source, _ = decode_source(request.model, driver)
        command = control.NeededLevels(source.identify().file, device.name)
        levels = driver.workers.consult(device, command, deadline_after(driver.hang_timeout))
        ceiling = min(driver.feature_level, request.feature_level or driver.feature_level)
        return pb.SupportedOperationsReply(supported=[level <= ceiling for level in levels])

    def prepareModel(
        self, request: pb.PrepareModelRequest, context: ServicerContext
    ) -> pb.PrepareModelReply:
        given = {field.name: value for field, value in request.ListFields()}
        shared = {name: given.pop(name) for name in ("device", "id", "model") if name in given}
        with_config = pb.PrepareModelWithConfigRequest(
            **shared, config=pb.PrepareModelConfig(**given)
        )
        return self.prepareModelWithConfig(with_config, context)

    def prepareModelWithConfig(
        self, request: pb.PrepareModelWithConfigRequest, context: ServicerContext
    ) -> pb.PrepareModelReply:
        with self._driver.sessions.get(request.device.session) as session:
            if request.model.HasField("followed"):
                return self._follow(session, request, context)
            try:
                source, digest = decode_source(request.model, self._driver)
            except FileNotVisibleError:
                return pb.PrepareModelReply(needs_content=True)
            replica = self._prepare(session, request, source, digest, context)
            if cache.is_requested(request.config.cache):
                try:
                    with _caching[replica.model.key.digest]:
                        _save(request, replica)
                except (Error, OSError) as error:
                    _log.warning("%r was not cached: %r", source.name, str(error))
        origin = self._served_file(request.model.file.served_name, digest)
        return _describe(replica, origin or source)

    def prepareModelFromCache(
        self, request: pb.PrepareModelFromCacheRequest, context: ServicerContext
    ) -> pb.PrepareModelReply:
        with self._driver.sessions.get(request.device.session) as session:
            deadline = deadline_of(request)
            with _caching[request.cache.token]:
                saved, model, compiled = cache.read(
                    request.cache, self._device(request.device).name
                )
                source = upload(model, compiled=compiled)
                del model, compiled
            saved.id, saved.config.deadline_ns = request.id, deadline or -1
            replica = self._prepare(session, saved, source, source.identify().digest, context)
        return _describe(replica, source)

    def allocate(self, request: pb.AllocateRequest, context: ServicerContext) -> pb.AllocateReply:
        with self._driver.sessions.get(request.device.session) as session:
            device = self._device(request.device)
            models = [
                session.get(number, PreparedModelHandle) for number in request.prepared_models
            ]
            is_elsewhere = any(model.replica.model.key.device != device for model in models)
            # A name's follower need not know its device, and GPU memory says where it lies.
            if is_elsewhere and not request.HasField("gpu_memory"):
                raise InvalidArgumentError(f"a buffer's models must all be on {device.name!r}")
            buffer = BufferHandle(request, models)
            try:
                buffer.allocate(session.number, self._driver.hang_timeout)
            except BaseException:
                buffer.close()
                raise
            session.add(request.id, buffer)
        return pb.AllocateReply(
            token=buffer.token, spec=wire.encode_spec(buffer.spec), is_on_device=buffer.is_on_device
        )

    def _device(self, reference: pb.DeviceRef) -> DeviceInfo:
        with self._driver.sessions.get(reference.session):
            return self._driver.devices.named(reference.name)

    def _served_file(self, name: str, digest: bytes) -> Source | None:
        entry = self._driver.names.entries.get(name)
        is_current = entry and entry.version.replicas[0].key.digest == digest
        return entry.version.origin if entry and is_current else None

    def _prepare(
        self,
        session: Session,
        request: pb.PrepareModelWithConfigRequest,
        source: Source,
        digest: bytes,
        context: ServicerContext,
    ) -> Replica:
        driver, config = self._driver, request.config
        options, scheduling = (
            decode_options(request.model.options, config),
            decode_scheduling(config),
        )
        device = driver.devices.named(request.device.name)
        key = ModelKey(digest, device, options, store_option_data(request.model.options))
        hold, patience = _new_hold(session, request.model), (deadline_of(config), context.is_active)
        if isinstance(source, ObjectSource) and request.model.HasField("python_object"):
            replica = driver.models.await_object(hold, key, source, *patience)
        else:
            driver.models.attach(hold, key, source)
            replica = driver.models.await_ready(hold, *patience)
        self._adopt(session, request.id, hold, replica, scheduling)
        return replica

    def _follow(
        self, session: Session, request: pb.PrepareModelWithConfigRequest, context: ServicerContext
    ) -> pb.PrepareModelReply:
        driver, config = self._driver, request.config
        if request.model.digest or cache.is_requested(config.cache):
            raise InvalidArgumentError("a name's content can change, so it has no digest or cache")
        hold, scheduling = _new_hold(session, request.model), decode_scheduling(config)
        hold.name = request.model.followed.name
        hold.overlay = decode_overlay(request, driver.devices.named(request.device.name))
        replica, version = driver.names.follow(hold, deadline_of(config), context.is_active)
        self._adopt(session, request.id, hold, replica, scheduling)
        options = describe_options(*version.replicas[0])
        # Ray can bring the file to a node that lacks the name, but not the name's options.
        reply = _describe(replica, None if options else version.origin)
        options |= {"call_timeout": version.call_timeout} if version.call_timeout else {}
        options |= {"follower": hold.number} if version.is_object else {}
        reply.version, reply.options_json = version.number, json.dumps(options)
        return reply

    def _adopt(
        self, session: Session, own_id: int, hold: Hold, replica: Replica, hints: SchedulingHints
    ) -> None:
        prepared = PreparedModelHandle(self._driver.models, hold, replica, hints)
        try:
            check_feature_level(replica.interface.feature_level, self._driver.feature_level)
        except Error:
            prepared.close()
            raise
        session.add(own_id, prepared)


def _new_hold(session: Session, model: pb.Model) -> Hold:
    return Hold(
        session.client, None if model.may_unload else math.inf, keep=check_keep(model.keep_seconds)
    )


def _describe(replica: Replica, source: Source | None) -> pb.PrepareModelReply:
    reply = wire.encode_interface(replica.interface)
    reply.digest = replica.model.key.digest
    reply.paths.extend(map(os.fsencode, source.paths(replica.file) if source else ()))
    return reply


def _save(request: pb.PrepareModelWithConfigRequest, replica: Replica) -> None:
    if replica.model.object_source:
        raise Error("it is a Python object")
    weights = replica.source.identify().weights if replica.source.is_kept else None
    if replica.file.external_files or replica.model.key.option_data or weights:
        raise Error("its weights lie in other files, or in its options")
    key, config = replica.model.key, request.config
    saved = pb.PrepareModelWithConfigRequest(
        device=pb.DeviceRef(name=key.device.name),
        model=pb.Model(options=request.model.options),
        config=config,
    )
    saved.config.ClearField("cache")
    saved.config.ClearField("deadline_ns")
    compiled = replica.worker.call(control.Compile(replica.number), deadline_of(config))
    content = Path(replica.file.path).read_bytes()
    replica.source.expect(key.digest)  # The file may have changed since it was loaded.
    cache.save(config.cache, cache.Entry(saved, content, compiled))
