"""IDevice."""

import builtins
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import NamedTuple, TypeVar

from google.protobuf.message import Message

from nnburst_shared.contract import defaults, wire
from nnburst_shared.contract.errors import (
    GeneralFailureError,
    InvalidArgumentError,
)
from nnburst_shared.contract.names import check_name
from nnburst_shared.contract.types import (
    CONFIG_LEVEL,
    LEVEL_OF_VERSION,
    Capabilities,
    DeviceType,
    ExecutionPreference,
    PadValue,
    PerformanceInfo,
    Priority,
)
from nnburst_shared.graph.types import Model
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.clock import check_deadline, check_keep
from nnburst_shared.system.paths import portable_path

from ._buffer import Buffer
from ._building import showing_progress
from ._model_sender import ModelSender, NeedsContentError
from ._prepared_model import PreparedModel
from ._session import ClientSession
from ._sources import AnySource, FollowedName, ModelSource, PythonObject, described

_Reply = TypeVar("_Reply", bound=Message)


class Cache(NamedTuple):
    """The files of a compilation cache, and 32 bytes that stand for the model in them."""

    model_path: str | os.PathLike[str]
    data_path: str | os.PathLike[str]
    token: bytes


class Role(NamedTuple):
    """A use of a driver buffer: as a prepared model's input or output at a position."""

    model: PreparedModel
    position: int
    probability: float = 1.0


class Device:
    def __init__(
        self,
        session: ClientSession,
        name: str,
        ceiling: int,
        uses_channel: bool,
        deadline: int | None,
    ) -> None:
        self.name = name
        self._session = session
        self._uses_channel = uses_channel
        self._reference = pb.DeviceRef(session=session.secret, name=wire.encode_text(name))
        reply = self._ask("getInterfaceVersion", pb.InterfaceVersionReply, deadline)
        self.interface_version = min(reply.version, max(LEVEL_OF_VERSION))
        if self.interface_version not in LEVEL_OF_VERSION:
            raise GeneralFailureError(f"the driver has the unknown version {reply.version}")
        self.feature_level = min(LEVEL_OF_VERSION[self.interface_version], ceiling)

    @cached_property
    def version_string(self) -> str:
        return self._ask("getVersionString", pb.VersionStringReply).version

    @cached_property
    def type(self) -> DeviceType:
        return DeviceType(self._ask("getType", pb.TypeReply).type)

    @cached_property
    def capabilities(self) -> Capabilities:
        found = self._ask("getCapabilities", pb.CapabilitiesReply).capabilities

        def info(message: pb.PerformanceInfo) -> PerformanceInfo:
            return PerformanceInfo(message.exec_time, message.power_usage)

        return Capabilities(
            info(found.relaxed_float32_to_float16_performance_scalar),
            info(found.relaxed_float32_to_float16_performance_tensor),
            {entry.type: info(entry.info) for entry in found.operand_performance},
            info(found.if_performance),
            info(found.while_performance),
        )

    @cached_property
    def extensions(self) -> tuple[str, ...]:
        return tuple(self._ask("getSupportedExtensions", pb.ExtensionsReply).names)

    @cached_property
    def cache_files_needed(self) -> tuple[int, int]:
        """The number of model files, and of data files."""
        reply = self._ask("getNumberOfCacheFilesNeeded", pb.CacheFileCountReply)
        return reply.num_model_cache, reply.num_data_cache

    def get_supported_operations(self, model: Model) -> list[bool]:
        """Whether this device, at this feature level, runs each operation of the main subgraph."""
        with described(model) as message:
            request = pb.SupportedOperationsRequest(
                device=self._reference, model=message, feature_level=self.feature_level
            )
            reply = self._session.rpc.call(
                "IDevice/getSupportedOperations", request, pb.SupportedOperationsReply, None
            )
        return list(reply.supported)

    def prepare_model(
        self,
        model: AnySource,
        *,
        preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER,
        priority: Priority = Priority.MEDIUM,
        deadline: int | None = None,
        hints: Iterable[tuple[int, bytes]] = (),
        extension_name_to_prefix: Iterable[tuple[str, int]] = (),
        threads: int | None = None,
        options: Mapping[str, object] | None = None,
        signature: str | None = None,
        max_batch: int = defaults.MAX_BATCH,
        state: Mapping[str, str] | None = None,
        pad: Mapping[str, PadValue] | None = None,
        digest: bytes = b"",
        cache: Cache | None = None,
        may_unload: bool = False,
        keep: float = 0,
    ) -> PreparedModel:
        """Prepares a graph, or a file: by its path, as bytes, or by the name it is served under.

        With the `digest` of an earlier PreparedModel, it prepares that very content or fails.
        With a `cache`, it also saves the model there if it can. With `may_unload`, the driver
        may end the prepared model while it is idle, so be ready to prepare it again. The model
        stays loaded for `keep` seconds after its last client has gone.
        """
        deadline = check_deadline(deadline)
        if isinstance(model, FollowedName) and max_batch is defaults.MAX_BATCH:
            max_batch = 0
        sender = ModelSender(threads, options, signature, max_batch, state, pad)
        sender.fields.keep_seconds = check_keep(keep)
        try:
            sender.fields.digest, sender.fields.may_unload = digest, may_unload
            config = pb.PrepareModelConfig(
                preference=pb.ExecutionPreference.ValueType(preference),
                priority=pb.Priority.ValueType(priority),
                deadline_ns=deadline,
                compilation_hints=wire.encode_hints(hints),
                extension_name_to_prefix=wire.encode_prefixes(extension_name_to_prefix),
                cache=_encode_cache(cache) if cache else None,
            )
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"a digest is bytes, and hints are (token, bytes) pairs: {error}"
            ) from None

        def prepare(message: pb.Model) -> PreparedModel:
            return self._prepared(lambda new: self._prepare(new, message, config, deadline))

        return sender.send(model, prepare)

    def publish(
        self,
        name: str,
        model: ModelSource | PythonObject,
        *,
        deadline: int | None = None,
        idle_unload: float | None = None,
        call_timeout: float | None = None,
        threads: int | None = None,
        options: Mapping[str, object] | None = None,
        signature: str | None = None,
        max_batch: int = 1,
        state: Mapping[str, str] | None = None,
        pad: Mapping[str, PadValue] | None = None,
    ) -> int:
        """Makes a model the next version of a name, on this device, and returns its number."""
        deadline, name = check_deadline(deadline), check_name(name)
        if idle_unload is not None and not (isinstance(idle_unload, Real) and idle_unload > 0):
            raise InvalidArgumentError(f"idle_unload is seconds above 0, not {idle_unload!r}")

        def publish(message: pb.Model) -> int:
            request = pb.PublishRequest(
                device=self._reference,
                name=name,
                model=message,
                deadline_ns=deadline,
                idle_unload_seconds=idle_unload or 0,
                call_timeout_seconds=call_timeout or 0,
                feature_level=self.feature_level,
            )
            reply = self._session.change("IDriver/publish", request, deadline)
            if reply.needs_content:
                raise NeedsContentError(message)
            return reply.version

        sender = ModelSender(threads, options, signature, max_batch, state, pad)
        if not isinstance(model, PythonObject):
            return sender.send(model, publish)
        replicas = [FollowedName(name, replica=number) for number in range(model.replicas)]
        with showing_progress(replicas, self._session.rpc.path):
            return sender.send(model, publish)

    def prepare_model_from_cache(
        self, cache: Cache, *, deadline: int | None = None
    ) -> PreparedModel:
        """Raises GeneralFailureError if the files are missing, damaged or another model's."""
        deadline, files = check_deadline(deadline), _encode_cache(cache)

        def prepare(own_id: int) -> pb.PrepareModelReply:
            request = pb.PrepareModelFromCacheRequest(
                device=self._reference, id=own_id, cache=files, deadline_ns=deadline
            )
            return self._session.rpc.call(
                "IDevice/prepareModelFromCache", request, pb.PrepareModelReply, deadline
            )

        return self._prepared(prepare)

    def allocate(
        self,
        input_roles: Iterable[Role] = (),
        output_roles: Iterable[Role] = (),
        dimensions: Sequence[int] | None = None,
        *,
        gpu_memory: tuple[bytes, bytes, int] | None = None,
        deadline: int | None = None,
    ) -> Buffer:
        """A driver buffer. A role is (prepared model, position), and perhaps a probability.

        `gpu_memory` has it lie in the caller's own: a CUDA IPC handle, a GPU's UUID and an offset.
        """
        request = pb.AllocateRequest(device=self._reference)
        try:
            if gpu_memory:
                place = request.gpu_memory
                place.handle, place.uuid, place.offset = gpu_memory
            if dimensions is not None:
                request.dimensions.CopyFrom(pb.Shape(extents=dimensions))
            for roles, field in (
                (input_roles, request.input_roles),
                (output_roles, request.output_roles),
            ):
                for model, position, probability in (Role(*role) for role in roles):
                    if model._session is not self._session:
                        raise InvalidArgumentError("a role's model is another connection's")
                    field.add(
                        model_index=len(request.prepared_models),
                        io_index=position,
                        probability=probability,
                    )
                    request.prepared_models.append(model._remote.reference.id)
        except (AttributeError, TypeError) as error:
            raise InvalidArgumentError(f"a role is (prepared model, position): {error}") from None

        def allocate(own_id: int) -> pb.AllocateReply:
            request.id = own_id
            return self._session.rpc.call("IDevice/allocate", request, pb.AllocateReply, deadline)

        return Buffer(self._session, allocate)

    def _ask(self, method: str, kind: builtins.type[_Reply], deadline: int | None = None) -> _Reply:
        return self._session.rpc.call(f"IDevice/{method}", self._reference, kind, deadline)

    def _prepared(self, prepare: Callable[[int], pb.PrepareModelReply]) -> PreparedModel:
        return PreparedModel(self._session, self.feature_level, self._uses_channel, prepare)

    def _prepare(
        self, object_id: int, model: pb.Model, config: pb.PrepareModelConfig, deadline: int | None
    ) -> pb.PrepareModelReply:
        request: Message
        if self.feature_level >= CONFIG_LEVEL:
            method = "IDevice/prepareModelWithConfig"
            request = pb.PrepareModelWithConfigRequest(
                device=self._reference, id=object_id, model=model, config=config
            )
        else:
            method = "IDevice/prepareModel"
            request = pb.PrepareModelRequest(
                device=self._reference,
                id=object_id,
                model=model,
                preference=config.preference,
                priority=config.priority,
                deadline_ns=deadline,
                cache=config.cache,
            )
        reply = self._session.rpc.call(method, request, pb.PrepareModelReply, deadline)
        if reply.needs_content:
            raise NeedsContentError(model)
        return reply


def _encode_cache(cache: Cache) -> pb.Cache:
    try:
        model, data, token = cache
        model_path, data_path = (os.fsencode(portable_path(path)) for path in (model, data))
        return pb.Cache(model_cache=[model_path], data_cache=[data_path], token=token)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"a cache is two paths and a token of bytes: {error}") from None
