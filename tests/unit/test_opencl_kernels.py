"""Each kernel against onnxruntime, with generated shapes and attributes."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes

from nnburst_server.backends import Environment, ModelFile
from nnburst_server.backends.opencl import OpenClBackend
from nnburst_server.contexts.cpu import CpuContext
from nnburst_server.tensors import TensorInfo
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import ExecutionConfig, PrepareOptions
from tests.support import onnx_models as models
from tests.support.needs import need_opencl
from tests.support.onnx_models import build, node, value

# PoCL compiles each variant on first use.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
quick = settings(max_examples=60)
ints, pick = st.integers, st.sampled_from
any_shape = shapes.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=5)
solid_shape = shapes.array_shapes(min_dims=1, max_dims=4, max_side=9)


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


class Checker:
    """Runs nodes whose result is "y" on OpenCL, and compares."""

    def __init__(self, folder, shares_host_memory, compute_units):
        self.path, self.backend = folder / "model.onnx", OpenClBackend()
        context = self.backend._context("opencl", CpuContext())
        context.shares_host_memory, context.compute_units = shares_host_memory, compute_units

    def __call__(self, nodes, feeds, opset=21, outputs=("y",), on_cpu=0, **constants):
        actual = self.run(nodes, feeds, opset, outputs, **constants)
        assert self.placement.get("cpu", 0) == on_cpu
        for ours, theirs in zip(actual, models.in_process(self.path).run(None, feeds), strict=True):
            assert ours.shape == theirs.shape
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * scale)

    def run(self, nodes, feeds, opset=21, outputs=("y",), **constants):
        inputs = [
            value(name, a.shape if a.dtype.kind == "i" else [None] * a.ndim, a.dtype)
            for name, a in feeds.items()
        ]
        results = [
            value(name, None, "float64" if "double" in name else "float32") for name in outputs
        ]
        models.save(build(nodes, inputs, results, opset, **constants), self.path)
        self.environment = environment = Environment(CpuContext())
        file = ModelFile(str(self.path), "the model")
        program = self.backend.prepare(file, "opencl", PrepareOptions(threads=1), environment)
        self.placement, handles = program.placement, {}
        for name, array in feeds.items():
            handles[name] = environment.cpu.create_tensor(TensorInfo(array.dtype, array.shape))
            handles[name].write(array)
        binding = program.bind(handles, dict.fromkeys(outputs), ExecutionConfig())
        for _ in range(2):  # The second time with new buffers.
            environment.registry.acquire_memory()
            binding.run()
            actual = binding.run()
            environment.registry.release_memory()
        return actual


@pytest.fixture(scope="module", params=[(True, 1), (False, 132)], ids=["importing", "as a big GPU"])
def check(request, tmp_path_factory):
    need_opencl()
    return Checker(tmp_path_factory.mktemp("kernels"), *request.param)


def pairs(draw, rank, low, high):
    return [draw(ints(low, high)) for _ in range(rank)]


def padding(draw, kernel):
    mode = draw(pick(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if mode != "NOTSET":
        return {"auto_pad": mode}
    return {"pads": [draw(ints(0, size - 1)) for size in kernel * 2]}


@quick
@given(data=st.data(), operator=pick(["Conv", "ConvTranspose"]))
def test_convolution(check, data, operator):
    draw = data.draw
    kernel = draw(pick([[1, 1], [3, 3], [2, 5], [3]]))
    groups, depth, filters = (
        draw(pick([1, 1, 2, 5])),
        draw(pick([1, 3, 70])),
        draw(pick([1, 2, 9, 66])),
    )
    given = {"strides": pairs(draw, len(kernel), 1, 3), "group": groups, **padding(draw, kernel)}
    if "SAME" not in given.get("auto_pad", ""):
        given["dilations"] = pairs(draw, len(kernel), 1, 2)
    x = noise(draw(ints(1, 3)), groups * depth, *pairs(draw, len(kernel), 9, 14))
    if operator == "Conv":
        weights = {"w": noise(groups * filters, depth, *kernel)}
    else:
        weights = {"w": noise(groups * depth, filters, *kernel)}
        given["output_padding"] = [draw(ints(0, stride - 1)) for stride in given["strides"]]
    if draw(st.booleans()):
        weights["b"] = noise(groups * filters)
    nodes = [node(operator, ["x", *weights], ["y"], **given)]
    if draw(st.booleans()):
        check(nodes, {"x": x}, **weights)
    else:
        check(nodes, {"x": x, **weights})


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose", "Neg"])
@pytest.mark.parametrize("ending", ["Relu", "Clip", "Tanh", "HardSwish", "swish"])
def test_batch_norm_and_activation_are_fused(check, operator, ending):
    first = node("Neg", ["x"], ["c"])
    if operator != "Neg":
        first = node(operator, ["x", "w", "shift"], ["c"], group=2)
    nodes = [first, node("BatchNormalization", ["c", "scale", "shift", "mean", "variance"], ["n"])]
    if ending == "swish":
        nodes += [node("Sigmoid", ["n"], ["gate"]), node("Mul", ["gate", "n"], ["y"])]
    else:
        nodes += [node(ending, ["n", "low", "high"] if ending == "Clip" else ["n"], ["y"])]
    scale, shift, mean, variance = noise(4, 18)
    terms = {"scale": scale, "shift": shift, "mean": mean, "variance": variance**2 + 0.1}
    bounds = {"low": np.float32(-1), "high": np.float32(2)}
    check(nodes, {"x": noise(1, 18, 4, 4)}, w=noise(18, 9, 1, 1), **terms, **bounds)
    if operator != "Neg":
        assert check.environment.counters.intermediate_bytes == 0


@quick
@given(data=st.data(), operator=pick(["MaxPool", "AveragePool"]))
def test_pooling(check, data, operator):
    draw = data.draw
    kernel = pairs(draw, draw(ints(1, 2)), 1, 4)
    given = {"strides": pairs(draw, len(kernel), 1, 3), **padding(draw, kernel)}
    if "pads" in given:
        given |= {"dilations": pairs(draw, len(kernel), 1, 2), "ceil_mode": draw(ints(0, 1))}
    else:
        assume(all(stride <= size for stride, size in zip(given["strides"], kernel, strict=True)))
    if operator == "AveragePool":
        given["count_include_pad"] = draw(ints(0, 1))
    x = noise(draw(ints(1, 2)), 3, *pairs(draw, len(kernel), 7, 12))
    check([node(operator, ["x"], ["y"], kernel_shape=kernel, **given)], {"x": x})


@quick
@given(solid_shape, pick(["GlobalAveragePool", "GlobalMaxPool"]))
def test_global_pooling(check, shape, operator):
    check([node(operator, ["x"], ["y"])], {"x": noise(2, 3, *shape[:3])})


@quick
@given(st.data(), solid_shape, ints(0, 1), pick([13, 21]))
def test_reduce_mean(check, data, shape, keeps, opset):
    axes = list(data.draw(shapes.valid_tuple_axes(len(shape), min_size=1)))
    old = node("ReduceMean", ["x"], ["y"], axes=axes, keepdims=keeps)
    new = node("ReduceMean", ["x", "axes"], ["y"], keepdims=keeps)
    check([old if opset < 18 else new], {"x": noise(*shape)}, opset, axes=np.int64(axes))


@quick
@given(st.data(), st.tuples(*[pick([1, 2, 17, 64, 150])] * 3), ints(0, 1), ints(0, 1))
def test_gemm(check, data, sizes, turns_a, turns_b):
    m, n, k = sizes
    feeds = {"a": noise(*(m, k)[:: 1 - 2 * turns_a]), "b": noise(*(k, n)[:: 1 - 2 * turns_b])}
    if (bias := data.draw(pick([None, (), (n,), (m, 1), (1, n), (m, n)]))) is not None:
        feeds["c"] = noise(*bias)
    factors = {name: data.draw(pick([1.0, 0.0, -0.5])) for name in ("alpha", "beta")}
    check([node("Gemm", list(feeds), ["y"], transA=turns_a, transB=turns_b, **factors)], feeds)


@quick
@given(
    shapes.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=5),
    pick([1, 40]),
)
def test_matmul(check, operands, deeper):
    a, b = map(list, operands.input_shapes)
    a[-1] = b[-min(2, len(b))] = a[-1] * deeper
    check([node("MatMul", ["a", "b"], ["y"])], {"a": noise(*a), "b": noise(*b)})


def test_matmul_of_no_depth_is_zero(check):
    # Not against the engine, which can leave such a result unwritten.
    [y] = check.run([node("MatMul", ["a", "b"], ["y"])], {"a": noise(3, 0), "b": noise(4, 0, 2)})
    np.testing.assert_array_equal(y, np.zeros((4, 3, 2), np.float32), strict=True)


@quick
@given(
    shapes.mutually_broadcastable_shapes(num_shapes=2, max_dims=7, min_side=0, max_side=3),
    pick(["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "PRelu"]),
)
def test_arithmetic(check, operands, operator):
    a, b = operands.input_shapes
    names = ["a", "b", "a"] if operator in ("Sum", "Max") else ["a", "b"]
    a = operands.result_shape if operator == "PRelu" else a
    check([node(operator, names, ["y"])], {"a": noise(*a), "b": np.asarray(noise(*b) + 1)})


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        *((name, {}) for name in ("Abs", "Neg", "Relu", "Sigmoid", "Softplus", "Sqrt", "Tanh")),
        *((name, {}) for name in ("Clip", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu")),
        ("Elu", {"alpha": 2.0}),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.1}),
        ("LeakyRelu", {"alpha": 0.3}),
    ],
)
def test_activations(check, operator, attributes):
    x = np.concatenate([4 * noise(300), np.float32([0, 90, -90])])
    check([node(operator, ["x"], ["y"], **attributes)], {"x": x})


@quick
@given(st.data(), solid_shape, pick([1, 40]), pick([11, 21]))
def test_softmax(check, data, shape, longer, opset):
    axis = data.draw(ints(-len(shape), len(shape) - 1))
    x = 30 * noise(*shape[:-1], shape[-1] * longer)
    check([node("Softmax", ["x"], ["y"], axis=axis)], {"x": x}, opset)


@settings(max_examples=200)
@given(
    st.data(),
    pick(["nearest", "linear"]),
    pick(
        ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    ),
    pick(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
)
def test_resize(check, data, mode, transformation, rounding):
    x = noise(1, 2, *pairs(data.draw, 2, 2, 12))
    given = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    if data.draw(st.booleans()):
        scales = np.float32([1, 1, *(data.draw(pick([0.5, 0.7, 1, 1.5, 2, 3])) for _ in "hw")])
        check([node("Resize", ["x", "", "s"], ["y"], mode=mode, **given)], {"x": x}, s=scales)
    else:
        feeds = {"x": x, "sizes": np.int64([1, 2, *pairs(data.draw, 2, 1, 20)])}
        check([node("Resize", ["x", "", "", "sizes"], ["y"], mode=mode, **given)], feeds)


@quick
@given(st.data(), any_shape)
def test_transpose_and_views(check, data, shape):
    order = data.draw(st.permutations(range(len(shape) + 1)))
    nodes = [
        node("Unsqueeze", ["x", "axes"], ["u"]),
        node("Transpose", ["u"], ["t"], perm=order),
        node("Flatten", ["t"], ["f"], axis=data.draw(ints(-len(shape), len(shape)))),
        node("Reshape", ["f", "shape"], ["r"]),
        node("Squeeze", ["r"], ["y"]),
    ]
    axes = np.int64([data.draw(ints(-1, len(shape)))])
    feeds = {"x": noise(*shape), "shape": np.int64([1, -1]), "axes": axes}
    check(nodes, feeds, outputs=["y", "t", "u"])


@quick
@given(st.data(), solid_shape)
def test_concat(check, data, shape):
    axis = data.draw(ints(0, len(shape) - 1))
    other = (*shape[:axis], data.draw(ints(0, 3)), *shape[axis + 1 :])
    parts = st.lists(pick(["x", "a", "b"]), min_size=1, max_size=3)
    nodes = [
        node("Neg", ["x"], ["a"]),
        node("Abs", ["z"], ["b"]),
        node("Concat", data.draw(parts), ["inner"], axis=axis),
        node("Concat", [*data.draw(parts), "inner", "b"], ["y"], axis=axis - len(shape)),
        node("Tanh", ["a"], ["later"]),
    ]
    outputs = ["y", "later", *data.draw(st.sets(pick(["a", "inner"])))]
    check(nodes, {"x": noise(*shape), "z": noise(*other)}, outputs=outputs)


def test_concat_of_channels_copies_nothing(check):
    nodes = [node("Neg", ["x"], ["a"]), node("Abs", ["x"], ["b"])]
    check([*nodes, node("Concat", ["a", "b"], ["y"], axis=1)], {"x": noise(1, 3, 5, 5)})
    assert check.environment.counters.intermediate_bytes == 0


def test_values_cross_between_devices_and_into_subgraphs(check):
    branch = models.graph([node("Add", ["a", "c"], ["z"])], [], [value("z", None)])
    nodes = [
        node("Relu", ["x"], ["a"]),
        node("Neg", ["a"], ["direct"]),
        node("Sin", ["a"], ["b"]),
        node("Mul", ["b", "direct"], ["c"]),
        node("If", ["flag"], ["d"], then_branch=branch, else_branch=branch),
        node("Shape", ["c"], ["shape"]),
        node("Reshape", ["d", "shape"], ["e"]),
        node("Sub", ["e", "a"], ["y"]),
    ]
    check(nodes, {"x": noise(2, 3), "flag": np.array(True)}, outputs=["y", "c"], on_cpu=2)
    assert check.placement["opencl"] == 6


def test_activation_that_only_the_cpu_context_takes(check):
    nodes = [node("Relu", ["x"], ["y"]), node("Abs", ["double"], ["double abs"])]
    feeds = {"x": noise(2), "double": np.float64([-2, 1])}
    _, result = check.run(nodes, feeds, outputs=["y", "double abs"])
    np.testing.assert_array_equal(result, np.float64([2, 1]), strict=True)
    assert check.placement == {"opencl": 1, "cpu": 1}


@pytest.mark.parametrize(
    ("operator", "a", "b"),
    [
        ("Add", (2,), (3,)),
        ("MatMul", (2, 3), (2, 3)),
        ("Gemm", (2, 3), (2, 3)),
        ("Conv", (1, 3, 5, 5), (8, 4, 3, 3)),
        ("Conv", (1, 3, 2, 2), (8, 3, 3, 3)),
    ],
)
def test_shapes_that_do_not_fit_are_refused(check, operator, a, b):
    with pytest.raises(InvalidArgumentError, match=f"{operator} node .* cannot take"):
        check.run([node(operator, ["a", "b"], ["y"])], {"a": noise(*a), "b": noise(*b)})
