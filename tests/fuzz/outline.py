"""Skimming an ONNX file gives what parsing it whole gives, and splicing keeps the rest."""

import io
from unittest.mock import patch

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from nnburst_server import onnx_outline
from nnburst_server.onnx_outline import skimming, splicing
from nnburst_server.system.memory_file import MemoryFile
from tests.support import onnx_models as models

MESSAGE = onnx.ModelProto


def seeds():
    external = models.two_layers(1)
    onnx.external_data_helper.set_external_data(external.graph.initializer[0], "weights", 0, 16)
    constant = models.node("Constant", [], ["y"], value=onnx.numpy_helper.from_array(np.ones(3)))
    others = (
        models.build([constant], [], [models.value("y", [3])]),
        models.unary("RandomNormalLike", [1], seed=1.0),
    )
    found = external, models.two_layers(1), models.looping(), models.structures(), *others
    return [model.SerializeToString() for model in found]


def run(data):
    file = MemoryFile(data)
    whole = onnx_outline.read(file.path)
    with patch.object(skimming, "_PIECE_BYTES", 8):  # So that a small file is read as a large one.
        skimmed = onnx_outline.read(file.path)
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        return  # The engine refuses it.
    assert skimmed == whole
    if splicing.is_onnx(file := io.BytesIO(data)):
        check_splicing(file, model)


def check_splicing(file, model):
    new = splicing.Extract(io.BytesIO(bytes(200)), 0, 200)
    tensors = [*splicing.initialisers(file), *splicing.inner_tensors(file)]
    contents = {tensor.field: splicing.inline_tensor(tensor, new) for tensor in tensors}
    pieces = (
        piece if isinstance(piece, bytes) else piece.file.getvalue()[piece.offset :][: piece.size]
        for piece in splicing.splice(file, contents)
    )
    graph = onnx.ModelProto.FromString(b"".join(pieces)).graph
    assert [t.raw_data for t in graph.initializer] == [bytes(200)] * len(model.graph.initializer)
    assert [node.op_type for node in graph.node] == [node.op_type for node in model.graph.node]
    assert graph.input == model.graph.input
