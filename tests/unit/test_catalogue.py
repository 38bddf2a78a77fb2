"""The catalogue's rules, and how it reads files."""

import hashlib
import io
import itertools

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnburst_server import onnx_outline
from nnburst_server.daemon.catalogue import file_scans, model_states
from nnburst_server.daemon.catalogue.crash_history import CrashHistory
from nnburst_server.onnx_outline import skimming
from tests.support import onnx_models as models


@pytest.mark.parametrize(
    ("state", "event"), [*itertools.product(model_states.ModelState, model_states.ModelEvent)]
)
def test_an_illegal_move_changes_nothing(state, event):
    life = model_states.ModelLife()
    life.state = state
    if event in model_states.TRANSITIONS[state]:
        life.move(event)
        assert life.state is model_states.TRANSITIONS[state][event]
    else:
        with pytest.raises(RuntimeError, match=state):
            life.move(event)
        assert life.state is state


def test_a_caller_waits_longer_after_each_crash_and_is_forgiven():
    history, waits = CrashHistory(), []
    for now in range(8):
        history.record("bad", now)
        waits.append(history.seconds_to_wait("bad", now))
    assert waits == [0, 0.5, 1, 2, 4, 8, 10, 10]
    assert history.seconds_to_wait("good", 7) == history.seconds_to_wait("bad", 17) == 0
    history.record("bad", 100)
    assert history.seconds_to_wait("bad", 100) == 0


def nested_model(sizes):
    """Inline tensors of these sizes, each followed by an external one, here and in a subgraph."""

    def tensors(prefix):
        for number, size in enumerate(sizes):
            yield onnx.numpy_helper.from_array(np.ones(size, np.uint8), f"{prefix}{number}")
            external = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
            external.external_data.add(key="location", value=f"{prefix}{number}.bin")
            yield external

    model, branch = models.relu(), models.relu().graph
    model.graph.initializer.extend(tensors("outer"))
    branch.initializer.extend(tensors("inner"))
    model.graph.node.append(models.node("If", ["x"], ["z"], then_branch=branch))
    return model.SerializeToString()


@settings(max_examples=60)
@given(st.lists(st.integers(0, 600), max_size=5), st.integers(40, 300))
def test_reading_in_pieces_finds_every_file_of_weights(sizes, piece):
    content = nested_model(sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(skimming, "_PIECE_BYTES", piece)
        patch.setattr(file_scans, "_PIECE_BYTES", piece)
        digest, names = file_scans.scan_file(io.BytesIO(content), is_model=True)
    assert digest == hashlib.sha256(content).digest()
    assert set(names) == {f"{p}{n}.bin" for p in ("inner", "outer") for n in range(len(sizes))}


@given(st.integers(0, 2000), st.binary(max_size=4))
def test_a_damaged_file_is_left_to_the_backend(position, noise):
    content = nested_model([500, 500])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(skimming, "_PIECE_BYTES", 64)
        names = onnx_outline.external_files(io.BytesIO(content[:position] + noise))
    assert names == ()
