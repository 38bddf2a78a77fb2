"""What `make fuzz` has found."""

import onnx
import pytest

import nnburst
from nnburst_server import onnx_outline
from nnburst_server.daemon.configuration.config_file import parse_config
from tests.support import onnx_models as models


def test_the_outline_keeps_a_text_that_is_longer_than_a_piece(tmp_path):
    model = models.relu()
    model.graph.input[0].name = name = "x" * (2 << 20)
    onnx.save(model, path := tmp_path / "model.onnx")
    assert name in onnx_outline.read(path).values_with_rank


def test_the_outline_of_a_large_file_passes_over_a_group(tmp_path):
    start, end = b"\xfb\x01", b"\xfc\x01"
    group = start + b"\x0a\x01x" + start + end + end
    (path := tmp_path / "model.onnx").write_bytes(
        group + models.add([0] * 2**19).SerializeToString()
    )
    assert onnx_outline.read(path).nodes == 1


@pytest.mark.parametrize("text", [f"device = 0x{'f' * 5000}", f"device{'.a' * 5000} = 1"])
def test_a_config_value_that_cannot_be_shown_is_refused(text):
    with pytest.raises(nnburst.InvalidArgumentError):
        parse_config(text.encode(), "/")
