"""Graph models in a real driver."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import nnburst
from nnburst import hal
from tests.support import graphs, real_models, tflite_graphs
from tests.support.drivers import kill
from tests.support.needs import need, need_module, need_opencl

X = np.arange(4, dtype=np.float32)


def test_a_graph_loads_recovers_and_pickles_like_a_file(load, driver):
    weights = hal.Memory(16)
    graphs.floats(weights)[:] = 1, 2, 3, 4
    b = hal.ModelBuilder()
    x, factors = b.input("x", (-1, 4)), b.pool_constant(weights, 0, hal.tensor((4,)))
    model = load(b.build({"y": b.mul(x, factors, act=hal.FusedActivation.RELU6)}))
    weights.close()
    assert [(spec.name, spec.shape) for spec in model.inputs] == [("x", (-1, 4))]
    for rows in 1, 3, 0:
        assert model.run(np.tile(X, (rows, 1)))["y"].tolist() == [[0, 2, 6, 6]] * rows
    [name] = [
        m["name"]
        for m in driver.status()["models"]
        if m["executions"] >= 3 and m["name"].startswith("graph-")
    ]
    kill(driver.worker(name))
    with pickle.loads(pickle.dumps(model)) as copy:
        assert copy.run([X])["y"].tolist() == model.run([X])["y"].tolist() == [[0, 2, 6, 6]]


def test_constants_in_pools_and_graphs_too_large_for_a_message(connect):
    device, pool = connect().device(), hal.Memory(4)
    graphs.floats(pool)[:] = 5
    for size in 4, 1 << 19:
        b = hal.ModelBuilder()
        x = b.add(b.input("x", (1,)), b.pool_constant(pool, 0, hal.tensor((1,))))
        prepared = device.prepare_model(b.build(b.mul(x, np.arange(size))))
        y = np.empty(size, np.float32)
        prepared.execute(hal.Request([X[1:2]], [y]))
        np.testing.assert_array_equal(y, 6 * np.arange(size))


def test_an_output_of_unknown_shape_reports_what_it_needs(connect):
    prepared = connect().device().prepare_model(graphs.adding(1, output_shape=(0,)))
    with pytest.raises(nnburst.OutputInsufficientSizeError) as caught:
        prepared.configure_execution_burst().execute(hal.Request([X], [bytearray(15)]))
    assert caught.value.output_shapes == (hal.OutputShape((4,), False, 16),)


def test_wrong_shapes_name_the_operation(load, connect):
    def mismatched(shape):
        b = hal.ModelBuilder()
        return b.build(b.add(b.relu(b.input("x", shape)), [1, 2, 3]))

    for refuse in load, connect().device().get_supported_operations:
        with pytest.raises(nnburst.InvalidArgumentError, match=r"operation 1 \(ADD\)"):
            refuse(mismatched((4,)))
    model = load(mismatched((-1,)))
    with pytest.raises(nnburst.InvalidArgumentError, match=r"operation 1 \(ADD\)"):
        model.run(X)
    assert model.run(X[:3])["output_0"].tolist() == [1, 3, 5]


def test_the_driver_validates_for_itself(connect):
    model, device = graphs.adding(1), connect().device()
    broken = replace(model, main=model.main._replace(operations=[]))
    for refuse in device.prepare_model, device.get_supported_operations:
        with pytest.raises(nnburst.InvalidArgumentError, match="operand 3: no operation writes"):
            refuse(broken)


def test_a_loop_ends_at_its_timeout_or_its_deadline(connect):
    burst = connect().device().prepare_model(graphs.counting_to()).configure_execution_burst()
    total = np.empty(1, np.float32)
    endless = hal.Request([X[1:2], X[:1]], [total])
    with pytest.raises(nnburst.MissedDeadlineError, match=r"timeout of 0\.001 s"):
        burst.execute(endless, loop_timeout=10**6)
    with pytest.raises(nnburst.MissedDeadlineError):
        burst.execute(endless, deadline=hal.deadline_after(0.05), loop_timeout=15 * 10**9)
    burst.execute(hal.Request([X[3:], X[2:3]], [total]), deadline=hal.deadline_after(10))
    assert total[0] == 4


def test_supported_operations_follow_the_device_and_the_level(connect, start_driver):
    b = hal.ModelBuilder()
    model = b.build(b.reverse(b.pack(0, [b.relu(b.input("x", (4,)))]), [1]))
    expected = {5: [True, False, False], 6: [True, True, False], 7: [True] * 3, 8: [True] * 3}
    for level, supported in expected.items():
        assert connect(feature_level=level).device().get_supported_operations(model) == supported
    low = connect(on=start_driver("--feature-level=6")).device()
    assert low.get_supported_operations(model) == expected[6]
    for device in low, connect(feature_level=6).device():
        with pytest.raises(nnburst.InvalidArgumentError, match="feature level 7"):
            device.prepare_model(model)
    other = connect().device("puppet-gpu")
    assert other.get_supported_operations(model) == [False] * 3
    assert not other.capabilities.operand_performance and low.capabilities.operand_performance


def test_an_extensions_operation_is_valid_and_unsupported(connect):
    device, model = connect().device(), graphs.chain(2)
    first, second = model.main.operations
    main = model.main._replace(operations=[first, second._replace(type=1 << 16 | 3)])
    extended = replace(model, main=main, extension_name_to_prefix=[("org.example.more", 1)])
    assert device.get_supported_operations(extended) == [True, False]
    with pytest.raises(nnburst.InvalidArgumentError, match=r"operation 1 .* extension"):
        device.prepare_model(extended)
    assert device.extensions == ("org.example.puppet",)


def test_numpy_operators_are_placed_beside_the_others(load, driver):
    need_opencl()
    b = hal.ModelBuilder()
    x = b.conv_2d(b.input("x", (1, 2, 2, 1)), [[[[2]]]], [0])
    model = load(b.build(b.tanh(b.roi_pooling(x, [[0, 0, 1, 1]], [0], 1, 1))), device="opencl")
    np.testing.assert_allclose(
        model.run(X.reshape(1, 2, 2, 1) / 8)["output_0"], [[[[np.tanh(0.75)]]]], 1e-6
    )
    [placement] = [m["placement"] for m in driver.status()["models"] if m["device"] == "opencl"]
    assert placement["cpu"] == 1 and placement["opencl"] >= 2


def test_a_real_quantised_network_follows_the_reference_kernels(driver):
    litert = need_module("ai_edge_litert.interpreter")
    need((path := real_models.MODELS / "mobilenet_v1_0.25_128_quant.tflite").exists(), path.name)
    reference = litert.Interpreter(
        str(path), experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF
    )
    reference.allocate_tensors()
    image = np.random.default_rng(0).integers(0, 256, (1, 128, 128, 3), np.uint8)
    reference.set_tensor(reference.get_input_details()[0]["index"], image)
    reference.invoke()
    expected = reference.get_tensor(reference.get_output_details()[0]["index"]).astype(int)
    with nnburst.load(tflite_graphs.as_graph(path), address=driver.address) as model:
        scores = model.run(image)["scores"]
    # They round twice in each of 28 layers. LiteRT's own fast kernels differ from them as much.
    assert scores.argmax() == expected.argmax() and np.abs(scores - expected).max() <= 9
