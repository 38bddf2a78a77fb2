"""Run a neural network in another process at the speed of running it in your own."""

from importlib import import_module
from typing import TYPE_CHECKING

from nnburst_shared import __version__
from nnburst_shared.contract.errors import (
    BusyError,
    ClosedError,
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
from nnburst_shared.contract.types import TensorSpec

from . import _onnxruntime_watch

if TYPE_CHECKING:
    from . import hal
    from ._api.bound_call import BoundCall
    from ._api.inside import cancelled, report_unbatched
    from ._api.language_model import language_model
    from ._api.model import Model, load
    from ._api.proxy import SharedObject, release
    from ._api.publishing import publish, unpublish, update
    from ._api.share import share
    from ._api.shared_arrays import empty
    from ._integrations.inference_session import InferenceSession
    from ._integrations.patching import patch_onnxruntime

_onnxruntime_watch.start()

# Imported on first use, so that a process which never runs a model does not pay for protobuf.
_MODULE_OF = {
    "BoundCall": "._api.bound_call",
    "InferenceSession": "._integrations.inference_session",
    "Model": "._api.model",
    "SharedObject": "._api.proxy",
    "cancelled": "._api.inside",
    "empty": "._api.shared_arrays",
    "language_model": "._api.language_model",
    "load": "._api.model",
    "patch_onnxruntime": "._integrations.patching",
    "publish": "._api.publishing",
    "release": "._api.proxy",
    "report_unbatched": "._api.inside",
    "share": "._api.share",
    "unpublish": "._api.publishing",
    "update": "._api.publishing",
}

__all__ = [
    "BoundCall",
    "BusyError",
    "ClosedError",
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
    "SharedObject",
    "StateLostError",
    "TensorSpec",
    "__version__",
    "cancelled",
    "empty",
    "hal",
    "language_model",
    "load",
    "patch_onnxruntime",
    "publish",
    "release",
    "report_unbatched",
    "share",
    "unpublish",
    "update",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "hal":
            return import_module(".hal", __name__)
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            globals()[name] = found = getattr(import_module(_MODULE_OF[name], __name__), name)
        except Exception as error:  # A protobuf of the wrong version raises no ImportError.
            if not import_module("nnburst_shared.objects.environments").is_lent():
                raise
            return import_module("._api.unavailable", __name__).Unavailable(name, error)
        return found
