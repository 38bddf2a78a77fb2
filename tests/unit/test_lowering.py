"""Lowered operations against their descriptions, where the conformance vectors are thin."""

import farmhash
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from nnburst import hal
from nnburst.hal._sources import resolve_source
from nnburst_server.backends import Environment, ModelFile
from nnburst_server.contexts.cpu import CpuContext
from nnburst_server.contexts.operators.farmhash import fingerprint64
from nnburst_server.system.memory_file import MemoryFile
from nnburst_server.tensors import HOST, TensorInfo
from nnburst_server.worker.tensors.discovery import Backends
from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.contract.types import ExecutionConfig, PrepareOptions

BACKENDS = Backends()
RANDOM = np.random.default_rng(0)
few = settings(max_examples=40)


def prepare(model):
    environment, file = Environment(CpuContext(1)), MemoryFile(resolve_source(model))
    graph = ModelFile(file.path, "the graph")
    return BACKENDS.prepare(graph, "cpu", PrepareOptions(1), environment), environment


def run(build, *arrays, **quantisation):
    b = hal.ModelBuilder()
    inputs = [
        b.input(
            f"x{n}",
            a.shape,
            a.dtype,
            **(quantisation if a.dtype.kind in "iu" and a.itemsize < 4 else {}),
        )
        for n, a in enumerate(arrays)
    ]
    program, environment = prepare(b.build(build(b, *inputs)))
    feeds = {
        f"x{n}": environment.registry.handle_for(a.copy().data, TensorInfo(a.dtype, a.shape), HOST)[
            0
        ]
        for n, a in enumerate(arrays)
    }
    outputs = dict.fromkeys(spec.name for spec in program.interface.outputs)
    results = program.bind(feeds, outputs, ExecutionConfig()).run()
    return results[0] if len(results) == 1 else results


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


@few
@given(array_shapes(max_dims=4), st.integers(0, 7), st.data())
def test_local_response_normalisation(shape, radius, data):
    axis, x = data.draw(st.integers(-len(shape), len(shape) - 1)), normal(*shape)
    positions = np.arange(shape[axis])
    band = np.abs(positions[:, None] - positions) <= radius
    sums = np.moveaxis(np.moveaxis(x * x, axis, -1) @ band, -1, axis)
    found = run(lambda b, x: b.local_response_normalization(x, radius, 2.0, 4.0, 0.75, axis), x)
    np.testing.assert_allclose(found, x / (2 + 4 * sums) ** 0.75, 1e-5, 1e-6)


@few
@given(array_shapes(max_dims=5), st.sampled_from("feiBb"), st.booleans(), st.data())
def test_slice(shape, dtype, has_fixed_size, data):
    x = (normal(*shape) * 9).astype(np.int32).astype(dtype)
    begin = [data.draw(st.integers(0, extent - 1)) for extent in shape]
    size = [data.draw(st.integers(-1, n - at)) for n, at in zip(shape, begin, strict=True)]
    cuts = tuple(slice(at, None if n == -1 else at + n) for at, n in zip(begin, size, strict=True))
    found = run(
        lambda b, x, begin, given: b.slice(x, begin, size if has_fixed_size else given),
        *(x, ints(*begin), ints(*size)),
        scale=0.5,
    )
    np.testing.assert_array_equal(found, x[cuts], strict=True)


@pytest.mark.parametrize("begin", [-1, 3, 9])
def test_a_slice_out_of_bounds_fails(begin):
    with pytest.raises(Error):
        run(lambda b, x, begin: b.slice(x, begin, [2]), normal(4), ints(begin))


@pytest.mark.parametrize("index", [-1, 3])
def test_a_lookup_out_of_bounds_fails(index):
    with pytest.raises(InvalidArgumentError):
        run(lambda b, at, table: b.embedding_lookup(at, table), ints(index), normal(3, 2))


@pytest.mark.parametrize("source", "feiB")
@pytest.mark.parametrize("target", "feiB")
def test_cast_truncates_saturates_and_ignores_quantisation(source, target):
    x = np.array([0, 1, 7, 200] if source == "B" else [-3.75, 0, 2.5, 300]).astype(source)
    out = hal.tensor((), target, **({"scale": 4, "zero_point": 9} if target == "B" else {}))
    expected = (x.astype(float).clip(0, 255) if target == "B" else x).astype(target)
    found = run(lambda b, x: b.cast(x, out=out), x, scale=0.5, zero_point=100)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_quantising_sends_ties_away_from_zero():
    out = hal.tensor((), "int8", scale=0.5, zero_point=1)
    x = np.array([-99, -1.25, -0.25, 0.2, 0.25, 1.25, 99], np.float32)
    assert run(lambda b, x: b.quantize(x, out=out), x).tolist() == [-128, -2, 0, 1, 2, 4, 127]


@pytest.mark.parametrize("axis", range(3))
def test_dequantising_per_channel(axis):
    x, scales = RANDOM.integers(-128, 128, (3, 3, 3), np.int8), np.array([0.5, 2, 4], np.float32)
    found = run(lambda b, x: b.dequantize(x), x, scale=scales, channel_dim=axis)
    np.testing.assert_array_equal(found, np.moveaxis(np.moveaxis(x, axis, -1) * scales, -1, axis))


@few
@given(st.sets(st.integers(-9, 40), min_size=1), st.sampled_from("fiB"))
def test_hashtable_lookup(keys, dtype):
    keys, queries = sorted(keys), list(range(-11, 43))
    values = (1 + np.arange(2 * len(keys))).reshape(-1, 2).astype(dtype)
    kinds = [hal.tensor((), dtype, scale=0.5 * (dtype == "B")), hal.tensor((), "B", scale=1)]
    rows, hits = run(
        lambda b, *given: b.hashtable_lookup(*given, out=kinds),
        *(ints(*queries), ints(*keys), values),
        scale=0.5,
    )
    assert hits.tolist() == [query in keys for query in queries]
    assert rows.tolist() == [
        values[keys.index(q)].tolist() if q in keys else [0, 0] for q in queries
    ]


def test_integer_division_floors_and_survives_zero():
    a, d = ints(7, -7, 7, 5, -(2**31)), ints(2, 2, -2, 0, 1)
    assert run(lambda b, a, d: b.div(a, d), a, d).tolist() == [3, -4, -4, 0, -(2**31)]


def test_top_k_prefers_the_later_of_equal_values():
    assert run(lambda b, x: b.topk_v2(x, 3), ints(5, 9, 5, 9))[1].tolist() == [3, 1, 2]


@few
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.sampled_from("Bb"))
def test_quantised_convolution_is_exact_at_full_range(stride, dilation, size, dtype):
    limits = np.iinfo(dtype)
    x = RANDOM.choice([limits.min, limits.max], (1, 9, 9, 16)).astype(dtype)
    weights = RANDOM.choice([-128, 127], (3, size, size, 16))
    scales, bias = np.array([1, 0.5, 0.25]) / 2**12, ints(100, -2000, 0)
    found = run(
        lambda b, x: b.conv_2d(
            *(x, b.constant(weights, "int8", scale=scales), bias),
            **dict(scheme=2, stride_w=stride, stride_h=stride),  # noqa: C408
            **dict(dilation_w=dilation, dilation_h=dilation),  # noqa: C408
            out=hal.tensor((), dtype, scale=1, zero_point=100),
        ),
        x,
        scale=1,
    )
    reach = (size - 1) * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(x[0].astype(int), (reach, reach), (0, 1))
    windows = windows[::stride, ::stride, :, ::dilation, ::dilation]
    real = (np.einsum("yxchw,ohwc->yxo", windows, weights) + bias) * scales
    expected = (np.trunc(real + np.copysign(0.5, real)) + 100).clip(limits.min, limits.max)
    np.testing.assert_array_equal(found[0], expected)


@pytest.mark.parametrize("length", [*range(4, 140), 192, 193, 500])
def test_fingerprints_are_farmhash(length):
    rows = RANDOM.integers(0, 256, (3, length), np.uint8)
    assert fingerprint64(rows).tolist() == [farmhash.fingerprint64(row.tobytes()) for row in rows]


@pytest.mark.parametrize("has_norm", [False, True])
def test_the_quantised_lstm_follows_the_float_one_with_peepholes_and_clipping(has_norm):
    gates, units = ("input", "forget", "cell", "output"), 8
    parts = {
        f"{s}_{g}": ("i1", 2**-8, (units, units)) for s in ("weights", "recurrent") for g in gates
    }
    parts |= {f"peephole_{g}": ("i2", 2**-15, (units,)) for g in gates if g != "cell"}
    parts |= {f"norm_{g}": ("i2", 2**-15, (units,)) for g in gates if has_norm}
    parts |= {"h": ("i1", 2**-7, (2, units)), "c": ("i2", 2**-12, (2, units))}
    random = np.random.default_rng(1)
    codes = {
        n: random.integers(-99, 99, s) * (1 if t == "i1" else 80) for n, (t, _, s) in parts.items()
    }
    biases = {f"bias_{gate}": random.normal(0, 0.3, units) for gate in gates}
    bias_scale = 2**-25 if has_norm else 2**-15
    x = random.integers(-128, 128, (2, units), np.int8)

    def quantised(b, x):
        given = {
            name: b.constant(codes[name], dtype, scale=scale, symmetric=name != "h")
            for name, (dtype, scale, _) in parts.items()
        }
        given |= {name: np.round(bias / bias_scale) for name, bias in biases.items()}
        given |= {f"scale_{gate}": 2**-12 for gate in gates}
        out = [given[name].operand._replace(lifetime=0, location=hal.Location()) for name in "hch"]
        return b.quantized_lstm(
            x, **given, cell_clip=1.0, hidden_zero_point=0, hidden_scale=2**-7, out=out
        )

    real = {name: codes[name] * scale for name, (_, scale, _) in parts.items()} | biases
    _, h, c, _ = run(lambda b, x: b.lstm(x, **real, cell_clip=1.0), x.astype(np.float32) / 128)
    found_h, found_c, _ = run(quantised, x, scale=2**-7)
    assert np.abs(c).max() == 1
    np.testing.assert_allclose(found_h / 2**7, h, atol=0.01)
    np.testing.assert_allclose(found_c / 2**12, c, atol=0.01)


@pytest.mark.parametrize("quantisation", [{}, {"scale": 0.1, "zero_point": 3}])
def test_no_transposes_are_left_between_layers(quantisation):
    b, dtype = hal.ModelBuilder(), "uint8" if quantisation else "float32"

    def ones(*shape):
        return b.constant(np.ones(shape), dtype, **quantisation)

    x = b.conv_2d(
        b.input("x", (1, 16, 16, 3), dtype, **quantisation), ones(5, 3, 3, 3), [0] * 5, act=3
    )
    y = b.depthwise_conv_2d(b.relu(x), ones(1, 3, 3, 5), [0] * 5, scheme=1)
    y = b.max_pool_2d(b.concatenation([b.add(x, y), x], 3), filter_w=2, filter_h=2)
    program, _ = prepare(b.build(b.conv_2d(y, ones(7, 1, 1, 10), [0] * 7)))
    optimised = onnx.load_model_from_string(program.compile()[32:])
    assert sum(node.op_type == "Transpose" for node in optimised.graph.node) <= 2
