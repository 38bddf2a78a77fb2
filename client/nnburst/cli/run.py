"""`nnburst run`."""

import argparse
import zipfile
from collections.abc import Mapping

import numpy as np

from nnburst_shared.contract import strict_json
from nnburst_shared.contract.errors import InvalidArgumentError, os_errors
from nnburst_shared.contract.serve_options import seconds
from nnburst_shared.contract.types import Array

from .._api.model import load
from . import input_files
from .progress import while_preparing
from .table import print_table


def add_options(parser: argparse.ArgumentParser) -> None:
    input_files.add_options(parser)
    parser.add_argument(
        "-o", "--output", metavar="OUT.npz", help="save the outputs (default: print them as JSON)"
    )
    parser.add_argument("--timeout", type=seconds, metavar="SECONDS", help="for the execution")


def run(arguments: argparse.Namespace) -> None:
    with while_preparing(arguments.model):
        model = load(arguments.model, address=arguments.address, device=arguments.device)
    with model:
        inputs = input_files.read_inputs(arguments.inputs, model)
        outputs = model.run(inputs, timeout=arguments.timeout)
    if arguments.output is None:
        print(_as_json(outputs), flush=True)
        return
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray):  # .npy has no form for a sequence or a map.
            outputs[name] = np.array(_as_json(value))
    with os_errors(f"cannot write {arguments.output!r}", InvalidArgumentError):
        _save(arguments.output, outputs)
    print_table([(name, array.dtype, array.shape) for name, array in outputs.items()])


def _as_json(value: object) -> str:
    def plain(item: Array | complex) -> object:
        return [item.real, item.imag] if isinstance(item, complex) else item.tolist()

    return strict_json.dumps(value, default=plain)


def _save(path: str, outputs: Mapping[str, Array]) -> None:
    # Not np.savez, which takes an output named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(array), allow_pickle=False)


def _storable(array: Array) -> Array:
    """.npy has no form for Python strings, or for bfloat16 and its kin, which float32 holds."""
    if array.dtype.hasobject:
        return array.astype(str)
    return array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)
