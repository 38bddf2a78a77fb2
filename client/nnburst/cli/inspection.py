"""`nnburst inspect`."""

import argparse
from collections.abc import Sequence
from typing import Any

from nnburst_shared.contract import shapes, strict_json
from nnburst_shared.contract.elements import name_of
from nnburst_shared.contract.types import TensorSpec

from .. import hal
from . import names
from .progress import while_preparing
from .table import print_table, printable


def add_options(parser: argparse.ArgumentParser) -> None:
    names.add_model_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def inspect(arguments: argparse.Namespace) -> None:
    keywords, source = names.model_keywords(arguments), hal.resolve_source(arguments.model)
    device = keywords.pop("device", None)
    model = (
        hal.FollowedName(source, device is None) if isinstance(source, hal.ServedName) else source
    )
    with while_preparing(arguments.model), hal.connect(arguments.address) as connection:
        prepared = connection.device("cpu" if device is None else device).prepare_model(
            model, **keywords
        )
        state, reason = prepared.inspect()
    found = {
        "version": prepared.version or None,
        "options": prepared.options_of_name,
        "inputs": list(map(_described, prepared.inputs)),
        "outputs": list(map(_described, prepared.outputs)),
        "is_stateful": prepared.is_stateful,
        "state": state,
        "can_batch": not reason,
        "unbatched_reason": reason,
    }
    if arguments.json:
        print(strict_json.dumps(found, indent=2), flush=True)
        return
    if prepared.version:
        options = printable(strict_json.dumps(found["options"]))
        print(f"version {prepared.version}, options: {options}\n")
    for role, specs in ("INPUT", prepared.inputs), ("OUTPUT", prepared.outputs):
        print_table([(role, "TYPE", "SHAPE", ""), *map(_row, specs)])
        print()
    print(f"state: {printable(_state(prepared, state))}")
    verdict = f"no: {reason}" if reason else "yes, with max_batch, if its rows are independent"
    print(f"can batch: {printable(verdict)}", flush=True)


def _described(spec: TensorSpec) -> dict[str, Any]:
    return {
        "name": spec.name,
        "type": spec.value_type or name_of(spec.dtype),
        "shape": spec.shape,
        "dimension_names": spec.dimension_names,
        "optional": spec.optional,
    }


def _row(spec: TensorSpec) -> Sequence[str]:
    kind = spec.value_type or name_of(spec.dtype)
    return spec.name, kind, shapes.describe(spec), "optional" * spec.optional


def _state(prepared: hal.PreparedModel, pairs: dict[str, str]) -> str:
    if pairs:
        return ", ".join(f"{output} -> {input_}" for output, input_ in pairs.items())
    if prepared.is_stateful:
        return "the model keeps its own, for each client"
    return "none; if an output is meant as the next call's input, give --state OUTPUT=INPUT"
