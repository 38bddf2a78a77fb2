import math
import os

import numpy as np
import pytest

from nnburst_server.contexts import host_facts
from nnburst_server.contexts.activations import Activation, Function
from nnburst_server.contexts.cpu import CpuContext
from nnburst_server.tensors import Allocator, TensorInfo
from nnburst_shared.contract.errors import Error, InvalidArgumentError

from .test_tensors import FLOAT, INFO, opencl_context

A, B, UNTOUCHED = 1.5, -0.5, 77
EXPECTED = {
    "NONE": lambda x: UNTOUCHED,
    "IDENTITY": lambda x: x,
    "LOGISTIC": lambda x: 1 / (1 + math.exp(-x)),
    "TANH": lambda x: A * math.tanh(B * x),
    "RELU": lambda x: max(0, x),
    "BOUNDED_RELU": lambda x: min(A, max(0, x)),
    "LU_BOUNDED_RELU": lambda x: min(A, max(B, x)),
    "LEAKY_RELU": lambda x: x if x > 0 else A * x,
    "SOFT_RELU": lambda x: math.log(1 + math.exp(x)),
    "ELU": lambda x: x if x >= 0 else A * (math.exp(x) - 1),
    "ABS": abs,
    "SQUARE": lambda x: x * x,
    "SQRT": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "LINEAR": lambda x: A * x + B,
    "HARD_SWISH": lambda x: x * min(6, max(0, x + 3)) / 6,
    "SWISH": lambda x: x / (1 + math.exp(-A * x)),
    "GELU": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "HARD_SIGMOID": lambda x: min(1, max(0, A * x + B)),
}


@pytest.fixture(scope="module", params=[CpuContext, opencl_context], ids=["cpu", "opencl"])
def context(request):
    return request.param()


@pytest.mark.parametrize("function", Function, ids=lambda function: function.name)
def test_activation(context, function):
    x = np.float32([-200, -4, -1, -0.25, 0, 0.25, 1, 4, 200])
    info, queue = TensorInfo(FLOAT, x.shape), context.create_queue()
    source, destination = context.create_tensor(info), context.create_tensor(info)
    source.write(x)
    destination.write(y := np.full_like(x, UNTOUCHED))
    context.create_activation(info, info, Activation(function, A, B))(queue, source, destination)
    destination.read(y)
    queue.finish()
    expected = [EXPECTED[function.name](float(number)) for number in x]
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("validate_only", [True, False])
def test_activations_are_always_validated(context, validate_only):
    relu, integers = Activation(Function.RELU), TensorInfo(np.dtype("int32"), (2, 3))
    assert (context.create_activation(INFO, INFO, relu, validate_only) is None) == validate_only
    for pair in (INFO, INFO._replace(shape=(6,))), (integers, integers), (INFO, integers):
        with pytest.raises(InvalidArgumentError):
            context.create_activation(*pair, relu, validate_only)


def test_context_cannot_close_under_what_it_made():
    context = CpuContext()
    tensor = context.create_tensor(INFO, allocate=False)
    with pytest.raises(Error, match="still has"):
        context.close()
    del tensor
    context.close()
    with pytest.raises(Error, match="closed"):
        context.create_queue()


def test_host_tensors_use_the_allocator_and_arrays_never_dangle():
    events = []

    class Recording(Allocator):
        def allocate(self, size, alignment):
            events.append(size)
            return super().allocate(size, alignment)

        def free(self, block):
            events.append(-len(block))

    tensor = CpuContext(allocator=Recording()).create_tensor(INFO)
    array = tensor.array
    tensor.free()
    assert (events, array.ctypes.data % 64) == ([24], 0)
    del array
    assert events == [24, -24]


def test_overrides_replace_detection():
    context = CpuContext(threads=7, instruction_sets=["sve"])
    assert context.capabilities == {"threads": 7, "instruction_sets": ["sve"]}


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("line", "expected"),
    [("flags\t: fpu avx2 fma", {"avx2", "fma"}), ("Features: fp asimd asimddp", {"neon", "dot"})],
)
def test_instruction_sets(tmp_path, line, expected):
    root = machine(tmp_path, {"proc/cpuinfo": f"processor: 0\n{line}\n"})
    assert host_facts.instruction_sets(root) == expected


V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "20000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 8),
        ("3:cpu,cpuacct:/docker/x", {**V1, "cpu,cpuacct/cpu.cfs_quota_us": "200000\n"}, 2),
        ("3:cpu,cpuacct:/", {**V1, "cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 8),
    ],
)
def test_budget_follows_affinity_and_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    machine(tmp_path / "sys/fs/cgroup", files)
    assert host_facts.usable_cores(machine(tmp_path, {"proc/self/cgroup": membership})) == cores
