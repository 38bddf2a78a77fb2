"""Calls that have onnxruntime's RunOptions."""

import json
import weakref
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from nnburst_shared.contract.errors import GeneralFailureError
from nnburst_shared.contract.options import RUN_OPTIONS_EXTENSION
from nnburst_shared.contract.types import CONFIG_LEVEL, Array, TensorSpec

from .. import hal
from .._api.model import Model
from .._api.shared_arrays import empty
from .._calls.pending_call import PendingCall
from .._onnxruntime_watch.unwatched import changed_attributes
from .ort_values import array_of
from .session_settings import calls_on, cannot_honour

_CHECK_SECONDS = 0.01
_PREFIX = 1
_adapters: "weakref.WeakKeyDictionary[Any, dict[str, Array]]" = weakref.WeakKeyDictionary()


def read_run_options(given: Any) -> tuple[bytes, dict[str, Array]]:
    """Returns its hint, or b"", and the inputs that its adapters bring."""
    attributes = changed_attributes(given, import_module("onnxruntime").RunOptions())
    attributes.pop("terminate", None)
    if attributes.get("enable_profiling"):
        raise cannot_honour("RunOptions.enable_profiling", "set it in the SessionOptions")
    entries: dict[str, str] = {}
    parameters: dict[str, Array] = {}
    for method, arguments in calls_on(given):
        if method == "add_run_config_entry":
            entries[arguments[0]] = arguments[1]
        elif method == "add_active_adapter":
            parameters = _parameters(arguments[0]) | parameters
        else:
            raise cannot_honour(f"RunOptions.{method}")
    hint = {"attributes": attributes, "entries": entries}
    return json.dumps(hint).encode() if attributes or entries else b"", parameters


def _parameters(adapter: object) -> dict[str, Array]:
    """They lie in shared memory, so that no run copies them."""
    if not (calls := calls_on(adapter)):
        return {}
    if (content := calls[-1][1][0]) not in _adapters:
        shared = {}
        for name, value in content.get_parameters().items():
            array = array_of(value)
            shared[name] = empty(array.shape, array.dtype)
            shared[name][...] = array
        _adapters[content] = shared
    return _adapters[content]


class SessionModel(Model):
    """Another caller of a loaded model, whose calls carry a hint and can be terminated."""

    def __init__(self, model: Model, hint: bytes) -> None:
        if hint:
            self._config = {
                "hints": [(_PREFIX << 16, hint)],
                "extension_name_to_prefix": [(RUN_OPTIONS_EXTENSION, _PREFIX)],
            }
        super().__init__(model._resilient, model._signature.interface)  # noqa: SLF001
        level = self.prepared.feature_level
        if hint and (level < CONFIG_LEVEL or not self.facts.get("takes_run_options")):
            raise cannot_honour("RunOptions on this device, or at this feature level")

    @property
    def facts(self) -> dict[str, Any]:
        return self.prepared.engine_facts

    @property
    def prepared(self) -> hal.PreparedModel:
        return self._resilient.prepared(None)

    @property
    def all_inputs(self) -> Sequence[TensorSpec]:
        return self._signature.interface.inputs

    def call_engine(self, function: str) -> Any:
        """Like a run, it outlasts a crash, and reports what that has lost."""
        prepared = self._resilient.latest(None)
        self._resilient.check_state()
        return prepared.call_engine(function)

    def take_place_of(self, earlier: "SessionModel", cause: str) -> None:
        """Its first call reports whatever state the other model had."""
        if (stake := earlier._resilient.stake).state:  # noqa: SLF001
            self._resilient.report_loss(stake.describe_loss(cause))

    def run_until_terminated(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None, options: Any
    ) -> dict[str, Array]:
        signature, lender = self._calling
        feeds, wanted = signature.feeds(inputs), signature.wanted(outputs)
        _check_not_terminated(options)
        workspace = lender.lend(None)
        try:
            pending = PendingCall(workspace, call := workspace.copy_in(feeds, wanted), None)
            try:
                while not pending.wait(hal.deadline_after(_CHECK_SECONDS)):
                    _check_not_terminated(options)
            except BaseException:
                if not pending.has_failed:
                    pending.cancel()
                raise
            return workspace.copy_out(call)
        finally:
            lender.give_back(workspace)


def _check_not_terminated(options: Any) -> None:
    if options.terminate:
        raise GeneralFailureError(
            "[ONNXRuntimeError] : 1 : FAIL : Exiting due to terminate flag being set to true."
        )
