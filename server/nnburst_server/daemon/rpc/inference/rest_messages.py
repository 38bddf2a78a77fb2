"""Converts between the protocol's REST form and its gRPC messages. No I/O."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message

from nnburst_shared.contract import limits, strict_json
from nnburst_shared.contract.elements import (
    STRING,
    array_of,
    decode_strings,
    dtype_named,
    encode_strings,
)
from nnburst_shared.contract.errors import InvalidArgumentError, past_limit
from nnburst_shared.contract.suggestions import suggestion
from nnburst_shared.contract.types import UNKNOWN, Interface

from . import open_inference_pb2 as pb
from .messages import datatype, parameter

_Kind = TypeVar("_Kind")
_REQUEST_KEYS = "id", "parameters", "inputs", "outputs", "model_name", "model_version"
_INPUT_KEYS = "name", "shape", "datatype", "parameters", "data"
_OUTPUT_KEYS = "name", "parameters"
_KIND_NAMES: dict[type, str] = {dict: "an object", list: "an array", str: "a string"}
_DTYPES = {"BYTES": "string", "BF16": "bfloat16", "BOOL": "bool"}
_DTYPES |= {f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {
    f"{kind}{bits}".upper(): f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
_JSON_TYPES: dict[str, set[type]] = {"O": {str}, "b": {bool}, "i": {int}, "u": {int}}
"""By the kind of a dtype."""
_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}


def parse_json(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"the body is not JSON: {error}") from None


def decode_request(body: bytes, json_length: int) -> pb.ModelInferRequest:
    """After its JSON, the body has the inputs that give a `binary_data_size`."""
    given = _object(parse_json(body[:json_length]), "the request", _REQUEST_KEYS)
    request, position = pb.ModelInferRequest(), json_length
    try:
        request.id = _typed(given.get("id", ""), str, "id")
        _add_parameters(given, request.parameters)
        for entry in _typed(given.get("inputs"), list, "inputs"):
            fields = _object(entry, "an input", _INPUT_KEYS)
            tensor = request.inputs.add(name=_typed(fields.get("name"), str, "an input's name"))
            what = f"input {tensor.name!r}"
            tensor.datatype = _typed(fields.get("datatype"), str, f"the datatype of {what}")
            shape = _typed(fields.get("shape"), list, f"the shape of {what}")
            if any(type(extent) is not int or extent < 0 for extent in shape):
                raise InvalidArgumentError(f"the shape of {what} must be whole numbers from 0 up")
            tensor.shape.extend(shape)
            _add_parameters(fields, tensor.parameters)
            size = parameter(tensor.parameters, "binary_data_size", int)
            if size is None and "shared_memory_region" not in tensor.parameters:
                data = _typed(fields.get("data"), list, f"the data of {what}")
                request.raw_input_contents.append(_packed(data, tensor, what))
            elif size is not None:
                if "data" in fields or not 0 <= size <= len(body) - position:
                    raise InvalidArgumentError(
                        f"{what} has a binary_data_size of {size}, so it takes no data, and needs "
                        f"as many of the {len(body) - position} bytes that are left after the JSON"
                    )
                request.raw_input_contents.append(body[position : (position := position + size)])
        for entry in _typed(given.get("outputs", []), list, "outputs"):
            fields = _object(entry, "an output", _OUTPUT_KEYS)
            wanted = request.outputs.add(name=_typed(fields.get("name"), str, "an output's name"))
            _add_parameters(fields, wanted.parameters)
    except InvalidArgumentError:
        raise
    except ValueError as error:  # protobuf's, for a huge number or half of a surrogate pair.
        raise InvalidArgumentError(
            f"the request has a value that cannot be used: {error}"
        ) from None
    if position < len(body):
        raise InvalidArgumentError(f"the last {len(body) - position} bytes belong to no input")
    return request


def decode_raw_request(body: bytes, interface: Interface) -> pb.ModelInferRequest:
    """A body without JSON is the model's only input, and its answer is binary too."""
    needed = [spec for spec in interface.inputs if not spec.optional]
    if len(needed) != 1 or (shape := needed[0].shape) is None or shape.count(UNKNOWN) > 1:
        raise InvalidArgumentError(
            "a body without JSON needs one input, with one open extent at most"
        )
    [spec], request = needed, pb.ModelInferRequest()
    if spec.dtype.hasobject:
        body, extent = len(body).to_bytes(4, "little") + body, 1
    else:
        extent = len(body) // (abs(math.prod(shape)) * spec.dtype.itemsize or 1)
    shape = tuple(extent if known == UNKNOWN else known for known in shape)
    request.inputs.add(name=spec.name, datatype=datatype(spec), shape=shape)
    request.raw_input_contents.append(body)
    request.parameters["binary_data_output"].bool_param = True
    return request


def encode_response(
    response: pb.ModelInferResponse, prefers_binary: bool
) -> tuple[bytes, list[bytes]]:
    """The JSON, and the binary data that follows it."""
    outputs, binary = [], []
    for tensor, content in zip(response.outputs, response.raw_output_contents, strict=True):
        shape = tuple(tensor.shape)
        entry: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": shape}
        if _is_binary(tensor, prefers_binary):
            entry["parameters"] = {"binary_data_size": len(content)}
            binary.append(content)
        elif (dtype := _dtype(tensor.datatype, f"output {tensor.name!r}")).hasobject:
            entry["data"] = decode_strings(memoryview(content), shape).ravel().tolist()
        elif len(content) > limits.JSON_BYTES:
            what = f"bytes of output {tensor.name!r} as JSON (binary_data may be larger)"
            raise past_limit(what, len(content), limits.JSON_BYTES)
        else:
            entry["data"] = np.frombuffer(content, dtype).tolist()
        outputs.append(entry)
    fields = {"model_name": response.model_name, "model_version": response.model_version}
    fields |= {"id": response.id} if response.id else {}
    return strict_json.dumps({**fields, "outputs": outputs}, separators=(",", ":")).encode(), binary


def bytes_for_json(response: pb.ModelInferResponse, prefers_binary: bool) -> int:
    """The size of the outputs that `encode_response` has to write out."""
    contents = response.raw_output_contents
    return sum(
        len(contents[place])
        for place, tensor in enumerate(response.outputs)
        if not _is_binary(tensor, prefers_binary)
    )


def plain(message: Message) -> dict[str, Any]:
    """For JSON. protobuf's own conversion would make strings of the 64-bit numbers."""

    def convert(field: Any, value: Any) -> Any:
        if isinstance(value, Message):
            return plain(value)
        if isinstance(value, Mapping):
            return {key: convert(field, item) for key, item in value.items()}
        if not isinstance(value, str | int | float):
            return [convert(field, item) for item in value]
        return field.enum_type.values_by_number[value].name if field.enum_type else value

    return {
        field.name: convert(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _is_binary(tensor: pb.ModelInferResponse.InferOutputTensor, by_default: bool) -> bool:
    wish = parameter(tensor.parameters, "binary_data", bool)
    return by_default if wish is None else bool(wish)


def _typed(value: object, kind: type[_Kind], what: str) -> _Kind:
    if not isinstance(value, kind):
        found = "is missing" if value is None else f"is {json.dumps(value)[:40]}"
        raise InvalidArgumentError(f"{what} must be {_KIND_NAMES[kind]}, and {found}")
    return value


def _object(value: object, what: str, keys: tuple[str, ...]) -> dict[str, Any]:
    fields = {key: item for key, item in _typed(value, dict, what).items() if item is not None}
    for key in fields.keys() - keys:
        raise InvalidArgumentError(f"{what} has the unknown key {key!r:.80}{suggestion(key, keys)}")
    return fields


def _add_parameters(fields: Mapping[str, Any], target: Mapping[str, pb.InferParameter]) -> None:
    for name, value in _typed(fields.get("parameters", {}), dict, "parameters").items():
        if type(value) not in _PARAMETER_FIELDS:
            raise InvalidArgumentError(
                f"the parameter {name!r:.80} is no string, number or boolean"
            )
        is_large = type(value) is int and value >= 2**63
        setattr(target[name], "uint64_param" if is_large else _PARAMETER_FIELDS[type(value)], value)


def _dtype(name: str, what: str) -> np.dtype[Any]:
    if name not in _DTYPES:
        raise InvalidArgumentError(
            f"JSON cannot hold the datatype {name!r:.40} of {what}{suggestion(name, _DTYPES)}; "
            "use binary data"
        )
    return dtype_named(_DTYPES[name])


def _packed(data: list[Any], tensor: pb.ModelInferRequest.InferInputTensor, what: str) -> bytes:
    dtype, shape = _dtype(tensor.datatype, what), tuple(tensor.shape)
    found: tuple[int, ...] = (len(data),)
    if list in (kinds := set(map(type, data))):
        nested = np.array(data, STRING)
        found, data = nested.shape, nested.ravel().tolist()
        kinds = set(map(type, data))
    if found not in (shape, (math.prod(shape),)):
        raise InvalidArgumentError(f"{what} has the shape {shape}, and its data {found}")
    allowed = _JSON_TYPES.get(dtype.kind, {int, float})
    if float in allowed and list not in kinds and kinds - allowed:
        kinds = set(map(type, data := strict_json.read_floats(data)))
    for kind in kinds - allowed:
        example = json.dumps(next(value for value in data if type(value) is kind))
        raise InvalidArgumentError(f"{what} is {tensor.datatype}, and cannot hold {example[:40]}")
    if dtype.hasobject:
        return encode_strings(np.array(data, STRING))
    try:
        with np.errstate(over="raise"):
            return array_of(data, dtype).tobytes()
    except (OverflowError, FloatingPointError, TypeError):
        raise InvalidArgumentError(f"{what} has a value too large for {tensor.datatype}") from None
