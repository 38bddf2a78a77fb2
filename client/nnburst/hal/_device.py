"""IDevice."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

from nnburst_shared import limits, wire
from nnburst_shared.clock import check_deadline
from nnburst_shared.errors import GeneralFailureError, InvalidArgumentError, past_limit
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.types import (
    CONFIG_LEVEL,
    LEVEL_OF_VERSION,
    Capabilities,
    DeviceType,
    ExecutionPreference,
    PerformanceInfo,
    Priority,
)

from ._memory import Memory
from ._prepared_model import PreparedModel
from ._session import Session
from ._sources import ModelSource, ServedName, resolve


class Device:
    def __init__(
        self, session: Session, name: str, ceiling: int, uses_channel: bool, deadline: int | None
    ) -> None:
        self.name = name
        self._session = session
        self._uses_channel = uses_channel
        self._reference = pb.DeviceRef(session=session.secret, name=wire.encode_text(name))
        reply = session.rpc.call(lambda s: s.device.getInterfaceVersion, self._reference, deadline)
        self.interface_version = min(reply.version, max(LEVEL_OF_VERSION))
        if self.interface_version not in LEVEL_OF_VERSION:
            raise GeneralFailureError(f"the driver has the unknown version {reply.version}")
        self.feature_level = min(LEVEL_OF_VERSION[self.interface_version], ceiling)

    @cached_property
    def version_string(self) -> str:
        rpc = self._session.rpc
        return rpc.call(lambda s: s.device.getVersionString, self._reference, None).version

    @cached_property
    def type(self) -> DeviceType:
        rpc = self._session.rpc
        return DeviceType(rpc.call(lambda s: s.device.getType, self._reference, None).type)

    @cached_property
    def capabilities(self) -> Capabilities:
        rpc = self._session.rpc
        found = rpc.call(lambda s: s.device.getCapabilities, self._reference, None).capabilities

        def info(message: pb.PerformanceInfo) -> PerformanceInfo:
            return PerformanceInfo(message.exec_time, message.power_usage)

        return Capabilities(
            info(found.relaxed_float32_to_float16_performance_scalar),
            info(found.relaxed_float32_to_float16_performance_tensor),
            {entry.type: info(entry.info) for entry in found.operand_performance},
            info(found.if_performance),
            info(found.while_performance),
        )

    def prepare_model(
        self,
        model: ModelSource,
        *,
        preference: ExecutionPreference = ExecutionPreference.FAST_SINGLE_ANSWER,
        priority: Priority = Priority.MEDIUM,
        deadline: int | None = None,
        hints: Iterable[tuple[int, bytes]] = (),
        extension_name_to_prefix: Iterable[tuple[str, int]] = (),
        threads: int | None = None,
        options: Mapping[str, object] | None = None,
        signature: str | None = None,
        max_batch: int = 1,
        digest: bytes = b"",
    ) -> PreparedModel:
        """Prepares a file, given as a path, as bytes, or by the name that it is served under.

        With the `digest` of an earlier PreparedModel, it prepares that very content or fails.
        """
        deadline = check_deadline(deadline)
        try:
            engine = pb.EngineOptions(
                threads=threads or 0,
                # The engines' enums are ints in all but type.
                options_json=json.dumps(dict(options), default=int) if options else "",
                signature=signature or "",
                max_batch=max_batch,
            )
            config = pb.PrepareModelConfig(
                preference=pb.ExecutionPreference.ValueType(preference),
                priority=pb.Priority.ValueType(priority),
                deadline_ns=deadline,
                compilation_hints=wire.encode_hints(hints),
                extension_name_to_prefix=wire.encode_prefixes(extension_name_to_prefix),
            )
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                "threads and max_batch are ints, signature is a str, options is a dict of JSON "
                f"values, and hints are (token, bytes) pairs: {error}"
            ) from None
        with _describe(model, pb.ModelFile(digest=digest, options=engine)) as message:
            return PreparedModel(
                self._session,
                self.feature_level,
                self._uses_channel,
                lambda object_id: self._prepare(object_id, message, config, deadline),
            )

    def _prepare(
        self, object_id: int, model: pb.Model, config: pb.PrepareModelConfig, deadline: int | None
    ) -> pb.PrepareModelReply:
        rpc = self._session.rpc
        if self.feature_level >= CONFIG_LEVEL:
            with_config = pb.PrepareModelWithConfigRequest(
                device=self._reference, id=object_id, model=model, config=config
            )
            return rpc.call(lambda s: s.device.prepareModelWithConfig, with_config, deadline)
        plain = pb.PrepareModelRequest(
            device=self._reference,
            id=object_id,
            model=model,
            preference=config.preference,
            priority=config.priority,
            deadline_ns=deadline,
        )
        return rpc.call(lambda s: s.device.prepareModel, plain, deadline)


@contextmanager
def _describe(model: ModelSource, file: pb.ModelFile) -> Iterator[pb.Model]:
    source = resolve(model)
    if isinstance(source, ServedName):
        file.served_name = wire.encode_text(source)
        yield pb.Model(file=file)
    elif isinstance(source, str):
        file.path = os.fsencode(source)
        yield pb.Model(file=file)
    elif len(source) > limits.MODEL_FILE_BYTES:
        raise past_limit("bytes in a model", len(source), limits.MODEL_FILE_BYTES)
    else:
        with Memory(len(source)) as memory:
            memory.buf[:] = source
            file.content.name, file.content.size = memory.name, memory.size
            yield pb.Model(file=file)
