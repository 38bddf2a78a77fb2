"""Converts and validates the protocol's messages. No I/O."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from nnburst_shared.contract import shapes
from nnburst_shared.contract.elements import array_of, name_of
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import UNKNOWN, Interface, OutputShape, Shape, TensorSpec

from . import open_inference_pb2 as pb
from .regions import RegisteredRegion

_DATATYPES = {"string": "BYTES", "bfloat16": "BF16"}
_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_VALUES_AT_ONCE = 1 << 14  # Other threads wait while these are converted.
FindRegion = Callable[[str], RegisteredRegion]


class RegionSlice(NamedTuple):
    """Part of a region. The offset counts from the start of its pool."""

    region: RegisteredRegion
    offset: int
    length: int


class InferRequest(NamedTuple):
    name: str
    interface: Interface
    inputs: dict[str, tuple[Shape, bytes | RegionSlice]]
    outputs: dict[str, RegionSlice | None]


class InferResult(NamedTuple):
    shape: OutputShape
    content: bytes


class Answer(NamedTuple):
    results: dict[str, InferResult]
    version: int


def datatype(spec: TensorSpec) -> str:
    name = name_of(spec.dtype)
    return _DATATYPES.get(name, name.upper().replace("FLOAT", "FP"))


def describe(spec: TensorSpec) -> pb.ModelMetadataResponse.TensorMetadata:
    shape = (UNKNOWN,) if spec.shape is None else spec.shape  # The protocol has no open rank.
    return pb.ModelMetadataResponse.TensorMetadata(
        name=spec.name, datatype=datatype(spec), shape=shape
    )


def parameter(given: Mapping[str, pb.InferParameter], name: str, *kinds: type) -> Any:
    """Its value, or None."""
    if name not in given or not (choice := given[name].WhichOneof("parameter_choice")):
        return None
    if type(value := getattr(given[name], choice)) not in kinds:
        raise InvalidArgumentError(f"the parameter {name} cannot be {value!r}")
    return value


def decode_call(
    request: pb.ModelInferRequest, interface: Interface, find: FindRegion
) -> InferRequest:
    call = InferRequest(request.model_name, interface, {}, {})
    raw = list(request.raw_input_contents)
    parts = [_region_slice(tensor.parameters, find) for tensor in request.inputs]
    if raw and len(raw) != parts.count(None):
        raise InvalidArgumentError(
            f"{parts.count(None)} inputs are inline, and there are {len(raw)} raw contents"
        )
    is_raw = bool(raw)
    for tensor, part in zip(request.inputs, parts, strict=True):
        spec = find_spec("input", interface.inputs, tensor.name, call.inputs)
        shape = tuple(tensor.shape)
        if tensor.datatype != datatype(spec):
            raise InvalidArgumentError(
                f"input {spec.name!r} expects {datatype(spec)}, got {tensor.datatype!r}"
            )
        if shapes.merge("input", spec, shape) != shape or not shapes.is_known(shape):
            raise InvalidArgumentError(f"input {spec.name!r} cannot have the shape {shape}")
        call.inputs[spec.name] = shape, part or (raw.pop(0) if is_raw else _packed(tensor, spec))
    for wanted in request.outputs:
        spec = find_spec("output", interface.outputs, wanted.name, call.outputs)
        if "classification" in wanted.parameters:
            raise InvalidArgumentError("this server lacks the classification extension")
        call.outputs[spec.name] = _region_slice(wanted.parameters, find)
    if not call.outputs:
        call.outputs.update((spec.name, None) for spec in interface.outputs if not spec.optional)
    return call


def encode_answer(
    request: pb.ModelInferRequest, interface: Interface, answer: Answer
) -> pb.ModelInferResponse:
    response = pb.ModelInferResponse(
        model_name=request.model_name, model_version=str(answer.version), id=request.id
    )
    specs = {spec.name: spec for spec in interface.outputs}
    parameters = {wanted.name: wanted.parameters for wanted in request.outputs}
    for name, (shape, content) in answer.results.items():
        response.outputs.add(
            name=name,
            datatype=datatype(specs[name]),
            shape=shape.dimensions,
            parameters=parameters.get(name),
        )
        response.raw_output_contents.append(content)
    return response


def find_spec(
    role: str, specs: Sequence[TensorSpec], name: str, seen: Mapping[str, object]
) -> TensorSpec:
    if name in seen:
        raise InvalidArgumentError(f"{role} {name!r} is given twice")
    for spec in specs:
        if spec.name == name:
            return spec
    known = ", ".join(repr(spec.name) for spec in specs)
    raise InvalidArgumentError(f"the model has no {role} {name!r}; it has {known}")


def _region_slice(given: Mapping[str, pb.InferParameter], find: FindRegion) -> RegionSlice | None:
    name = parameter(given, "shared_memory_region", str)
    length = parameter(given, "shared_memory_byte_size", int)
    offset = parameter(given, "shared_memory_offset", int) or 0
    if name is None and length is None:
        return None
    if name is None or length is None:
        raise InvalidArgumentError("shared_memory_region and shared_memory_byte_size go together")
    region = find(name)
    if min(offset, length) < 0 or offset + length > region.size:
        raise InvalidArgumentError(
            f"{length} bytes at {offset} do not lie within the {region.size} of the region {name!r}"
        )
    return RegionSlice(region, region.offset + offset, length)


def _packed(tensor: pb.ModelInferRequest.InferInputTensor, spec: TensorSpec) -> bytes:
    field = _CONTENTS_FIELDS.get(tensor.datatype)
    values = getattr(tensor.contents, field) if field else []
    if len(values) != (count := math.prod(tensor.shape)):
        raise InvalidArgumentError(
            f"input {spec.name!r} needs {count} values in {field or 'raw_input_contents'}, "
            f"and has {len(values)}"
        )
    if spec.dtype.hasobject:
        return b"".join(struct.pack("<I", len(value)) + value for value in values)
    steps = (values[start : start + _VALUES_AT_ONCE] for start in range(0, count, _VALUES_AT_ONCE))
    try:
        return b"".join(array_of(step, spec.dtype).tobytes() for step in steps)
    except OverflowError as error:
        raise InvalidArgumentError(f"input {spec.name!r}: {error}") from None
