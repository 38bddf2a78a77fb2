"""HAL graphs: their speed beside plain ONNX, and how lowering scales."""

import gc
import json
import statistics
import time

import numpy as np

import nnburst
from nnburst import hal
from nnburst.cli.conformance import vectors
from nnburst.cli.timing import compare
from nnburst.hal._sources import resolve_source
from nnburst_server.backends import ModelFile
from nnburst_server.backends.hal_graph.program import needed_levels
from tests.support import graphs, onnx_models
from tests.support.drivers import Driver
from tests.support.onnx_models import node, value

from .latency import SECONDS, figures

MOBILENET = "mobilenet_224_gender_basic_fixed"


def as_plain_onnx(case):
    """The network as its author would write it in NCHW, without nnburst's lowering."""
    operands, nodes, weights = case["operands"], [], {"zero": np.float32(0), "six": np.float32(6)}
    for operation in case["operations"]:
        x, y = f"t{operation['inputs'][0]}", f"t{operation['outputs'][0]}"
        given = [operands[index] for index in operation["inputs"][1:]]
        if operation["type"] == "LOGISTIC":
            nodes.append(node("Sigmoid", [x], [y]))
            continue
        numbers = [operand["values"][0] for operand in given if not operand["dimensions"]]
        scheme, stride_w, stride_h, *_, activation = numbers
        geometry = {
            "strides": [stride_h, stride_w],
            "auto_pad": ["SAME_UPPER", "VALID"][scheme - 1],
        }
        made = f"{y}_sum" if activation else y
        if operation["type"] == "AVERAGE_POOL_2D":
            nodes.append(node("AveragePool", [x], [made], kernel_shape=numbers[4:2:-1], **geometry))
        else:
            kernel, bias = (np.float32(o["values"]).reshape(o["dimensions"]) for o in given[:2])
            is_depthwise = operation["type"] == "DEPTHWISE_CONV_2D"
            weights[f"{y}_w"] = kernel.transpose((3, 0, 1, 2) if is_depthwise else (0, 3, 1, 2))
            weights[f"{y}_b"], groups = bias, len(bias) if is_depthwise else 1
            nodes.append(node("Conv", [x, f"{y}_w", f"{y}_b"], [made], group=groups, **geometry))
        if activation:
            nodes.append(node("Clip", [made, "zero", "six"], [y]))
    ends = [
        [value(f"t{i}", [operands[i]["dimensions"][a] for a in (0, 3, 1, 2)])]
        for i in (*case["inputIndexes"], *case["outputIndexes"])
    ]
    return onnx_models.build(nodes, *ends, **weights)


def mobilenet(report, folder):
    if not graphs.vector_files():
        report.heading(f"Skipped: {graphs.VECTORS} is missing")
        return
    line = next(line for line in graphs.vector_lines() if f'"{MOBILENET}"' in line[:200])
    case = vectors.parse(MOBILENET, line)
    path = onnx_models.save(as_plain_onnx(json.loads(line)), folder / "plain.onnx")
    pool = hal.Memory(len(case.pool_values))
    pool.buf[:] = case.pool_values
    sides = {
        "graph": (hal.Model(case.main, [], case.inline_values, [pool]), case.inputs[0]),
        "plain": (path, case.inputs[0].transpose(0, 3, 1, 2)),
    }
    with Driver(folder) as driver:
        calls = {}
        for name, (source, image) in sides.items():
            call = nnburst.load(source, address=driver.address, threads=1).bind()
            next(iter(call.inputs.values()))[...] = image
            call.run()
            np.testing.assert_allclose(
                next(iter(call.outputs.values())).ravel(), case.expected[0].ravel(), atol=1e-5
            )
            calls[name] = call.run
        driver.await_rest()
        graph, plain = compare(calls, SECONDS).values()
    report.heading(f"The float MobileNet as plain NCHW ONNX: {figures(plain)}")
    report.row("as a HAL graph", graph.median_us / plain.median_us, figures(graph), 1.2)


def scaling(report, folder):
    times = {}
    for count in 1_000, 10_000:
        (folder / str(count)).write_bytes(resolve_source(graphs.chain(count)))
        times[count] = []
    gc.collect()
    gc.freeze()  # As in a worker.
    for _ in range(9):
        for count, taken in times.items():
            start = time.perf_counter()
            assert len(needed_levels(ModelFile(str(folder / str(count)), "the graph"))) == count
            taken.append(time.perf_counter() - start)
    gc.unfreeze()
    few, many = map(statistics.median, times.values())
    report.heading(f"Validating and lowering 1,000 operations: {few * 1000:.0f} ms")
    report.row("10,000 operations", many / few, f"{many * 1000:.0f} ms", 12)


def graph_models(report, folder):
    mobilenet(report, folder)
    scaling(report, folder)
