"""Conversion between wire messages and canonical types."""

from collections.abc import Iterable
from typing import Any

from ..proto import hal_pb2 as pb
from . import errors
from .channel_messages import encode_text as encode_text
from .channel_messages import status_code
from .elements import dtype_named, name_of
from .errors import Error, InvalidArgumentError, OutputInsufficientSizeError
from .types import (
    Argument,
    ExecutionResult,
    ExtensionPrefix,
    Hint,
    Interface,
    Invocation,
    OutputShape,
    Pool,
    Quantisation,
    Shape,
    TensorSpec,
    Timing,
)

PlainRequest = pb.ExecuteRequest | pb.ExecuteFencedRequest | pb.BurstExecuteRequest
"""The requests of the methods that take no ExecutionConfig."""


def encode_status(error: Error) -> pb.Status:
    return pb.Status(
        code=pb.ErrorStatus.ValueType(status_code(error)), message=encode_text(str(error))
    )


def raise_for_status(status: pb.Status) -> None:
    if status.code:
        raise errors.from_status(status.code, status.message)


def encode_spec(spec: TensorSpec) -> pb.TensorSpec:
    return pb.TensorSpec(
        name=spec.name,
        type=pb.ElementType.Value(name_of(spec.dtype).upper()),
        shape=encode_shape(spec.shape),
        dimension_names=spec.dimension_names,
        optional=spec.optional,
        quantisation=pb.Quantisation(**spec.quantisation._asdict()) if spec.quantisation else None,
        value_type=spec.value_type,
        is_shape_a_hint=spec.is_shape_a_hint,
    )


def decode_spec(spec: pb.TensorSpec) -> TensorSpec:
    return TensorSpec(
        spec.name,
        dtype_named(pb.ElementType.Name(spec.type).lower()),
        tuple(spec.shape.extents) if spec.HasField("shape") else None,
        tuple(spec.dimension_names),
        spec.optional,
        Quantisation(spec.quantisation.scale, spec.quantisation.zero_point)
        if spec.HasField("quantisation")
        else None,
        spec.value_type,
        spec.is_shape_a_hint,
    )


def encode_interface(interface: Interface) -> pb.PrepareModelReply:
    return pb.PrepareModelReply(
        inputs=map(encode_spec, interface.inputs),
        outputs=map(encode_spec, interface.outputs),
        is_stateful=interface.is_stateful,
        feature_level=interface.feature_level,
        metadata_json=interface.metadata_json,
        engine_json=interface.engine_json,
    )


def parse_interface(encoded: bytes) -> Interface:
    reply = pb.PrepareModelReply.FromString(encoded)
    inputs, outputs = (tuple(map(decode_spec, side)) for side in (reply.inputs, reply.outputs))
    texts = reply.metadata_json, reply.engine_json
    return Interface(inputs, outputs, reply.is_stateful, reply.feature_level, *texts)


def encode_hints(hints: Iterable[tuple[int, bytes]]) -> list[pb.TokenValuePair]:
    return [pb.TokenValuePair(token=token, value=value) for token, value in hints]


def decode_hints(hints: Iterable[pb.TokenValuePair]) -> tuple[Hint, ...]:
    return tuple(Hint(hint.token, hint.value) for hint in hints)


def encode_prefixes(prefixes: Iterable[tuple[str, int]]) -> list[pb.ExtensionNameAndPrefix]:
    return [pb.ExtensionNameAndPrefix(name=name, prefix=prefix) for name, prefix in prefixes]


def decode_prefixes(prefixes: Iterable[pb.ExtensionNameAndPrefix]) -> tuple[ExtensionPrefix, ...]:
    return tuple(ExtensionPrefix(entry.name, entry.prefix) for entry in prefixes)


def encode_invocation(invocation: Invocation) -> bytes:
    config = invocation.config
    try:
        return pb.Invocation(
            request=pb.Request(
                inputs=map(_encode_argument, invocation.inputs),
                outputs=map(_encode_argument, invocation.outputs),
                pools=map(_encode_pool, invocation.pools),
                growable_outputs=invocation.growable_outputs,
                reshapable_inputs=invocation.reshapable_inputs,
            ),
            memory_identifier_tokens=invocation.tokens,
            config=pb.ExecutionConfig(
                measure_timing=config.measure,
                loop_timeout_duration_ns=config.loop_timeout,
                execution_hints=encode_hints(config.hints),
                extension_name_to_prefix=encode_prefixes(config.extension_name_to_prefix),
            ),
        ).SerializeToString()
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"a request field has the wrong type or size: {error}") from None


def config_fields(config: pb.ExecutionConfig, has_config: bool) -> dict[str, Any]:
    """What stands for a config in a request: itself, or else the fields of a PlainRequest."""
    if has_config:
        return {"config": config}
    timeout = loop_timeout_of(config)
    return {"measure_timing": config.measure_timing, "loop_timeout_duration_ns": timeout}


def loop_timeout_of(message: pb.ExecutionConfig | PlainRequest) -> int:
    return message.loop_timeout_duration_ns if message.HasField("loop_timeout_duration_ns") else -1


def encode_result(result: ExecutionResult, version: int = 0) -> pb.ExecutionReply:
    on_device, in_driver = result.timing
    return pb.ExecutionReply(
        output_sufficient_size=all(shape.is_sufficient for shape in result.output_shapes),
        output_shapes=[
            pb.OutputShape(dimensions=dimensions, is_sufficient=is_sufficient, length=length)
            for dimensions, is_sufficient, length in result.output_shapes
        ],
        timing=pb.Timing(time_on_device_ns=on_device, time_in_driver_ns=in_driver),
        version=version,
    )


def encode_failure(error: Error) -> pb.ExecutionReply:
    if isinstance(error, OutputInsufficientSizeError):
        return encode_result(ExecutionResult(error.output_shapes))
    reply = encode_result(ExecutionResult(()))
    reply.status.CopyFrom(encode_status(error))
    return reply


def decode_result(reply: pb.ExecutionReply) -> ExecutionResult:
    """The result of a successful execution. Raises the error of any other."""
    raise_for_status(reply.status)
    shapes = tuple(
        OutputShape(tuple(shape.dimensions), shape.is_sufficient, shape.length)
        for shape in reply.output_shapes
    )
    if not reply.output_sufficient_size:
        needs = "; ".join(
            f"output {index} has shape {shape.dimensions} and needs {shape.length} bytes"
            for index, shape in enumerate(shapes)
            if not shape.is_sufficient
        )
        raise OutputInsufficientSizeError(f"too little room: {needs}", output_shapes=shapes)
    return ExecutionResult(shapes, decode_timing(reply.timing))


def decode_timing(timing: pb.Timing) -> Timing:
    return Timing(timing.time_on_device_ns, timing.time_in_driver_ns)


def decode_shape(message: pb.RequestArgument | pb.AllocateRequest | pb.CopyRequest) -> Shape | None:
    return tuple(message.dimensions.extents) if message.HasField("dimensions") else None


def _encode_pool(pool: Pool) -> pb.RequestMemoryPool:
    if pool.buffer:
        return pb.RequestMemoryPool(token=pool.buffer)
    return pb.RequestMemoryPool(pool=pb.Memory(name=pool.name, size=pool.size))


def encode_shape(shape: Shape | None) -> pb.Shape | None:
    return None if shape is None else pb.Shape(extents=shape)


def _encode_argument(argument: Argument | None) -> pb.RequestArgument:
    if argument is None:
        return pb.RequestArgument(has_no_value=True)
    pool_index, offset, length, dimensions, padding = argument
    location = pb.DataLocation(pool_index=pool_index, offset=offset, length=length, padding=padding)
    return pb.RequestArgument(location=location, dimensions=encode_shape(dimensions))
