"""Runs a new model once on made-up inputs, so that its first caller does not pay for that."""

import threading
from contextlib import suppress

import numpy as np

from nnburst_shared.contract.types import Array, ExecutionConfig, TensorSpec

from ...backends import Program
from ...backends.runner import RunnerOutputs
from ...control import WARMING_SECONDS
from ...tensors import FactoryRegistry
from .runners import RunnerKey, Runners


def warm(engine: Program, registry: FactoryRegistry) -> None:
    if engine.interface.is_stateful or engine.is_irreplaceable:
        return  # A run would change its later answers.
    inputs = [spec for spec in engine.interface.inputs if not spec.optional]
    outputs = RunnerOutputs(tuple(spec.name for spec in engine.interface.outputs))
    key = RunnerKey(tuple(spec.name for spec in inputs), outputs, ExecutionConfig())
    registry.acquire_memory()
    with suppress(Exception):  # A model may refuse such inputs, and still be sound.
        runner = Runners(engine, registry).take(key)
        (timer := threading.Timer(WARMING_SECONDS, runner.cancel)).start()
        try:
            runner.run({spec.name: _made_up(spec) for spec in inputs})
        finally:
            timer.cancel()
    registry.release_memory()


def _made_up(spec: TensorSpec) -> Array:
    """Ones, since a division by zero can crash an engine."""
    shape = [1 if extent < 0 else extent for extent in spec.shape or ()]
    return np.full(shape, "" if spec.dtype.hasobject else 1, spec.dtype)
