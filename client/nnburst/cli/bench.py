"""`nnburst bench`."""

import argparse
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np

from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.contract.serve_options import seconds
from nnburst_shared.contract.types import UNKNOWN, Array

from .._api.model import Model, load
from . import input_files
from .engines import in_process
from .progress import while_preparing
from .table import print_table
from .timing import compare

_BASELINE = "in-process"


def add_options(parser: argparse.ArgumentParser) -> None:
    input_files.add_options(parser)
    parser.add_argument("--threads", type=int, default=1, help="on both sides (default: 1)")
    parser.add_argument("--seconds", type=seconds, default=0.5, help="for each row (default: 0.5)")
    parser.add_argument("--gap", type=seconds, default=0.0, help="seconds between calls")


def bench(arguments: argparse.Namespace) -> None:
    with ExitStack() as stack:
        with while_preparing(arguments.model):
            models = {
                transport: stack.enter_context(
                    load(
                        arguments.model,
                        address=arguments.address,
                        device=arguments.device,
                        threads=arguments.threads,
                        transport=transport,
                    )
                )
                for transport in ("channel", "grpc")
            }
        feeds = _feeds(arguments, models["channel"])
        calls: dict[str, Callable[[], object]] = {}
        if os.path.isfile(arguments.model):  # A served model's file is not ours to open.
            calls[_BASELINE] = in_process(
                arguments.model, arguments.device, arguments.threads, feeds
            )
        for transport, model in models.items():
            if not any(array.dtype.hasobject for array in feeds.values()):
                call = model.bind({name: array.shape for name, array in feeds.items()})
                for name, array in feeds.items():
                    call.inputs[name] = array
                calls[f"{transport}, call.run()"] = call.run
            calls[f"{transport}, model.run()"] = partial(model.run, feeds)
        latencies = compare(calls, arguments.seconds, arguments.gap)
    base = latencies.get(_BASELINE)
    rows = [
        (name, f"{median:.1f}", f"{p99:.1f}", f"{median / base.median_us:.2f}" if base else "-")
        for name, (median, p99) in latencies.items()
    ]
    print_table([("", "median µs", "p99 µs", "of in-process"), *rows])


def _feeds(arguments: argparse.Namespace, model: Model) -> dict[str, Array]:
    """The inputs that were given; ones, with 1 for each open extent, for the others."""
    if names := [spec.name for spec in model.inputs if spec.value_type]:
        raise InvalidArgumentError(f"bench takes only tensors, and {names[0]!r} is none")
    feeds = model._signature.feeds(input_files.read_inputs(arguments.inputs, model))
    made_up = [spec for spec in model.inputs if spec.name not in feeds]
    for spec in made_up:
        shape = [1 if extent == UNKNOWN else extent for extent in spec.shape or ()]
        feeds[spec.name] = np.full(shape, "a" if spec.dtype.hasobject else 1, spec.dtype)
    try:
        model.run(feeds)
    except Error as error:
        if not made_up:
            raise
        raise InvalidArgumentError(
            f"the model does not run on made-up inputs; give real ones as NAME=FILE ({error})"
        ) from None
    return {name: feeds[name] for name in model._signature.inputs if name in feeds}
