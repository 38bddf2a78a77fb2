"""What `make fuzz` has found."""

import onnx

from nnburst_server import onnx_outline
from tests.support import onnx_models as models


def test_the_outline_keeps_a_text_that_is_longer_than_a_piece(tmp_path):
    model = models.relu()
    model.graph.input[0].name = name = "x" * (2 << 20)
    onnx.save(model, path := tmp_path / "model.onnx")
    assert name in onnx_outline.read(path).values_with_rank
