"""A REST body is refused, or becomes a call whose tensors can be sent back as JSON."""

import json

from nnburst_server.daemon.rpc.inference import messages, rest_messages
from nnburst_server.daemon.rpc.inference import open_inference_pb2 as pb
from nnburst_shared.contract.errors import InvalidArgumentError

from .interfaces import INTERFACE

VALUES = [
    *("0", "-1", "1e999", "NaN", "1.5", "true", "null", "[]", "{}", "[[]]", "[1, [2]]", "[0, 2]"),
    *(str(2**63 - 1), str(2**64), "9" * 400, "[" * 70 + "1" + "]" * 70, str([1] * 70), "[2, 1, 0]"),
    *(
        f"[0, {2**62}]",
        '""',
        '"\\ud800"',
        '"\\u0000"',
        '"FP16"',
        '"-Infinity"',
        '"BYTES"',
        '"classification"',
    ),
    *('"shared_memory_offset"', '"binary_data_output"', '{"a": [1]}', '["a"]', '["\\ud800"]'),
]
_END_OF_JSON = b"\n\n"


def seeds():
    x = {"name": "x", "datatype": "FP32", "shape": [1, 2]}
    others = [
        {"name": "text", "datatype": "BYTES", "shape": [1], "data": ["é"]},
        {"name": "any", "datatype": "INT64", "shape": [2, 0, 1], "data": []},
        {"name": "any", "datatype": "INT64", "shape": [], "data": [9223372036854775807]},
        {"name": "hinted", "datatype": "BOOL", "shape": [1], "data": [True]},
        *({"name": "any", "datatype": t, "shape": [1], "data": [1]} for t in ("BF16", "UINT8")),
    ]
    outputs = [{"name": "y", "parameters": {"binary_data": True}}]
    head = {"id": "1", "parameters": {"timeout": 5, "sequence_id": "a"}, "outputs": outputs}
    for other in others:
        yield json.dumps(head | {"inputs": [x | {"data": [[1, 2.5e3]]}, other]}).encode()
    region = {"shared_memory_region": "r", "shared_memory_byte_size": 8}
    yield json.dumps({"inputs": [x | {"parameters": region}]}).encode()
    binary = json.dumps({"inputs": [x | {"parameters": {"binary_data_size": 8}}]}).encode()
    yield from (binary + _END_OF_JSON + bytes(8), _END_OF_JSON + bytes(16))


def run(data):
    text, _, binary = data.partition(_END_OF_JSON)
    if text:
        request = rest_messages.decode_request(text + binary, len(text))
    else:
        request = rest_messages.decode_raw_request(binary, INTERFACE)
    call = messages.decode_call(request, INTERFACE, no_region)
    if not binary:
        response = pb.ModelInferResponse(id=request.id)
        for tensor in request.inputs:
            response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
            response.raw_output_contents.append(call.inputs[tensor.name][1])
        json.loads(rest_messages.encode_response(response, False)[0], parse_constant=not_json)


def not_json(word):
    raise AssertionError(f"a reply holds a bare {word}")


def no_region(name):
    raise InvalidArgumentError(f"there is no region {name!r}")
