"""Run a neural network in another process at the speed of running it in your own."""

from nnburst_shared import __version__
from nnburst_shared.errors import (
    DeadObjectError,
    DeviceUnavailableError,
    Error,
    ErrorStatus,
    GeneralFailureError,
    InvalidArgumentError,
    MissedDeadlineError,
    OutputInsufficientSizeError,
    ResourceExhaustedError,
    StateLostError,
)
from nnburst_shared.types import TensorSpec

from . import hal
from ._bound_call import BoundCall
from ._inference_session import InferenceSession
from ._model import Model, load
from ._shared_arrays import empty

__all__ = [
    "BoundCall",
    "DeadObjectError",
    "DeviceUnavailableError",
    "Error",
    "ErrorStatus",
    "GeneralFailureError",
    "InferenceSession",
    "InvalidArgumentError",
    "MissedDeadlineError",
    "Model",
    "OutputInsufficientSizeError",
    "ResourceExhaustedError",
    "StateLostError",
    "TensorSpec",
    "__version__",
    "empty",
    "hal",
    "load",
]
