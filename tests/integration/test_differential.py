"""Small generated models, on each backend, against the engine in-process.

Each model gets a series of calls, since a backend learns from its first calls.
"""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnburst
from tests.support import onnx_models as models
from tests.support import tflite_models
from tests.support.needs import need_module, need_opencl
from tests.support.onnx_models import node, value

SHAPES = st.lists(st.tuples(st.integers(0, 5), st.integers(1, 4)), min_size=2, max_size=5)


def compare(driver, content, shapes, engine, tolerance=0.0, **keywords):
    """`engine` takes x, and returns a list of results. Where it fails, so must the driver."""
    random = np.random.default_rng(0)
    with nnburst.load(content, address=driver.address, threads=1, **keywords) as model:
        for shape in (shape for shape in shapes for _ in range(3)):
            x = random.integers(-2, 3, shape).astype(np.float32)
            try:
                expected = engine(x)
            except Exception:
                with pytest.raises((nnburst.InvalidArgumentError, nnburst.GeneralFailureError)):
                    model.run(x)
                continue
            for ours, theirs in zip(model.run(x).values(), expected, strict=True):
                np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


# For each step, its nodes from a matrix `a` to a matrix `b`, by way of `t`.
ONNX_STEPS = [
    lambda a, b, t: [node("Relu", [a], [b])],
    lambda a, b, t: [node("Identity", [a], [b])],
    lambda a, b, t: [node("Transpose", [a], [b])],
    lambda a, b, t: [node("Add", [a, "x"], [b])],
    lambda a, b, t: [node("Mul", [a, "row"], [b])],
    lambda a, b, t: [node("Softmax", [a], [b])],
    lambda a, b, t: [node("Concat", [a, a], [b], axis=0)],
    lambda a, b, t: [node("ReduceSum", [a, "first"], [b])],
    lambda a, b, t: [node("NonZero", [a], [t]), node("Cast", [t], [b], to=1)],
    lambda a, b, t: [node("Cast", [a], [t], to=8), node("Cast", [t], [b], to=1)],
    lambda a, b, t: [
        node("SequenceConstruct", [a, a], [t]),
        node("ConcatFromSequence", [t], [b], axis=1),
    ],
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("opencl", marks=pytest.mark.slow)])
@settings(max_examples=40)
@given(
    steps=st.lists(st.sampled_from(ONNX_STEPS), min_size=1, max_size=4),
    declared=st.sampled_from([None, ["n", "m"], ["m", "n"], [None, None], [2, 3]]),
    shapes=SHAPES,
)
def test_onnx(driver, device, steps, declared, shapes):
    if device == "opencl":
        need_opencl()
    names = ["x", *(f"v{n}" for n in range(len(steps)))]
    nodes = [
        part
        for step, a, b in zip(steps, names, names[1:], strict=False)
        for part in step(a, b, f"{b}t")
    ]
    outputs = [value(name, declared) for name in dict.fromkeys((names[-1], names[1]))]
    constants = {"row": np.float32([1, 2, 3]), "first": [0]}
    content = models.build(
        nodes, [value("x", ["n", "m"])], outputs, **constants
    ).SerializeToString()
    session = models.in_process(content)
    tolerance = 1e-5 * (device == "opencl")
    compare(
        driver, content, shapes, lambda x: session.run(None, {"x": x}), tolerance, device=device
    )


# For each step, its operator and its second input: 0 is the model's input.
LITERT_STEPS = [
    ("NEG", None),
    ("ABS", None),
    ("ADD", 0),
    ("MUL", np.float32([1, 2, 3])),
    ("TRANSPOSE", np.int32([1, 0])),
    ("TILE", np.int32([2, 1])),
    ("RESHAPE", np.int32([-1, 2])),
    ("REVERSE_V2", np.int32([0])),
    ("WHERE", None),
]


@settings(max_examples=40)
@given(
    steps=st.lists(st.sampled_from(LITERT_STEPS), min_size=1, max_size=3),
    declared=st.sampled_from([{"shape": [2, 3]}, {"shape": [1, 1], "shapeSignature": [-1, -1]}]),
    has_signature=st.booleans(),
    shapes=SHAPES,
)
def test_litert(driver, steps, declared, has_signature, shapes):
    engine = need_module("ai_edge_litert.interpreter")
    tensors, operators, last = [declared], [], 0
    for name, second in steps:
        reads = [last] if second is None else [last, 0]
        if isinstance(second, np.ndarray):
            reads[1] = len(tensors)
            tensors.append(second)
        if name == "WHERE":
            operators.append((name, reads, reads := [len(tensors)]))
            tensors.append(declared | {"dtype": "int64"})
        operators.append(("CAST" if name == "WHERE" else name, reads, [last := len(tensors)]))
        tensors.append(declared)
    content = tflite_models.chain(tensors, operators, [0], [last], has_signature)

    def run(x):
        interpreter = engine.Interpreter(model_content=content, num_threads=1)
        interpreter.resize_tensor_input(0, x.shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, x)
        interpreter.invoke()
        shape = interpreter.get_output_details()[0]["shape"]
        return [interpreter.get_tensor(last) if shape.all() else np.empty(shape, np.float32)]

    compare(driver, content, shapes, run)


PYTORCH_STEPS = [
    lambda x: x.relu(),
    lambda x: x.T,
    lambda x: x.clone().add_(1),
    lambda x: x.softmax(1),
    lambda x: x.nonzero().float(),
    lambda x: x * x.shape[0],
    lambda x: x + 100 if x.shape[0] % 2 else x,
    lambda x: -x if x.shape[0] > x.shape[1] else x,
    lambda x: x.reshape(-1, 2),
    lambda x: x[1:],
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=25)
@given(steps=st.lists(st.sampled_from(PYTORCH_STEPS), min_size=1, max_size=3), shapes=SHAPES)
def test_pytorch(driver, steps, shapes):
    torch = need_module("torch")

    class Network(torch.nn.Module):
        def forward(self, x):
            # A shape that depends on the data cannot be branched on, so that step comes last.
            for step in sorted(dict.fromkeys(steps), key=lambda step: step is PYTORCH_STEPS[4]):
                x = step(x)
            return x

    open_shapes = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)]
    program = torch.export.export(Network(), (torch.ones(5, 4),), dynamic_shapes=open_shapes)
    torch.export.save(program, content := io.BytesIO())
    module = torch.export.load(io.BytesIO(content.getvalue())).module()
    shapes = [*shapes, (5, 4)]
    compare(driver, content.getvalue(), shapes, lambda x: [module(torch.tensor(x)).numpy()], 1e-6)
