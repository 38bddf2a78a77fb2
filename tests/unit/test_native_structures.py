"""Python's copies of the C library's structures have the same fields, at the same offsets."""

import ctypes
import shutil
import subprocess
from importlib import import_module
from pathlib import Path

import pytest

from nnburst_server import native
from nnburst_server.control import running_calls
from nnburst_server.native import gpu_ledger
from nnburst_server.statistics import latencies
from nnburst_shared import channel
from nnburst_shared.contract.limits import RANK
from tests.support.needs import need, need_module

# For each C file: the module that mirrors it, and each structure's name in Python and in C.
MIRRORS = {
    "loop.h": (
        "native",
        {"Tensor": "Tensor", "Loan": "Loan", "StateFields": "State", "RequestFields": "Request"}
        | {"BatcherFields": "Batcher", "RepeatFields": "Repeat"},
    ),
    "gpu.h": ("native.gpu_ledger", {"Tenant": "Tenant", "Ledger": "Ledger"}),
    "onnx_runtime.c": ("backends.onnx_runtime.c_call", {"OnnxCall": "OnnxCall"}),
    "litert.c": (
        "backends.litert.compiled",
        {"_Instance": "LiteRtInstance", "_Model": "LiteRtModel"},
    ),
    "cuda.c": (
        "backends.pytorch.cuda_native",
        {"_Graph": "CudaGraph", "NativeQueue": "CudaQueue", "NativeModel": "CudaModel"},
    ),
}
NAMES_IN_C = {"functions": "set_context"}
"""Python has an array where C has several fields."""


def assert_in_c(file, facts):
    """Has the compiler check each C expression against its value in Python."""
    need(compiler := shutil.which("cc"), "a C compiler")
    lines = [f'#include "{file}"']
    lines += [f'_Static_assert({fact} == {value}, "{fact}");' for fact, value in facts.items()]
    folders = [f"-I{Path(package.__file__).parent}" for package in (native, channel)]
    command = [compiler, "-std=gnu11", "-fsyntax-only", "-xc", *folders, "-"]
    checked = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr


@pytest.mark.parametrize(
    "file", [*list(MIRRORS)[:-1], pytest.param("cuda.c", marks=pytest.mark.slow)]
)
def test_structures(file):
    if file == "cuda.c":
        need_module("torch")
    name, structures = MIRRORS[file]
    module, facts = import_module(f"nnburst_server.{name}"), {}
    for ours, theirs in structures.items():
        structure = getattr(module, ours)
        facts[f"sizeof({theirs})"] = ctypes.sizeof(structure)
        for field, _ in structure._fields_:
            place = getattr(structure, field)
            facts[f"offsetof({theirs}, {NAMES_IN_C.get(field, field)})"] = place.offset
            if field not in NAMES_IN_C:
                facts[f"sizeof((({theirs} *)0)->{field})"] = place.size
    assert_in_c(file, facts)


def test_constants():
    facts = {
        name: getattr(native, name)
        for name in ("RAN", "DECLINED", "LATER", "MOST_MEMBERS", "NO_ROWS")
    }
    facts |= {"MOST_RANK": RANK, "BUCKETS": latencies.BUCKETS}
    facts["sizeof(Record)"] = running_calls._RECORD.size
    facts["offsetof(Record, length)"] = 8 * running_calls.LENGTH_AT
    facts["offsetof(Record, began)"] = 8 * running_calls.BEGAN_AT
    facts["offsetof(Record, method)"] = 8 * running_calls.METHOD_AT
    assert_in_c("loop.h", facts)


def test_constants_of_the_gpu_ledger():
    assert_in_c(
        "gpu.h", {name: value for name, value in vars(gpu_ledger).items() if name.isupper()}
    )


def test_table_of_onnx_runtimes_functions():
    from nnburst_server.backends.onnx_runtime import c_call

    functions = len(c_call._FUNCTIONS_OF_THE_LOOP)
    assert_in_c("onnx_runtime.c", {"offsetof(OnnxApi, memory_info)": 8 * functions})


def test_a_wrong_offset_is_caught():
    with pytest.raises(AssertionError, match="is_in_use"):
        assert_in_c("loop.h", {"offsetof(Loan, is_in_use)": 0})
