"""onnxruntime's InferenceSession, with the model in the driver. It needs no engine here."""

import os
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

from nnburst_shared.system.closing import Closing

from .. import hal
from .._api.model import Model
from .descriptions import ModelMetadata, NodeArg
from .driver_session import DriverSession
from .io_binding import allow_driver_sessions
from .session_settings import Providers, cannot_honour


def _forwarding(name: str) -> Callable[..., Any]:
    def forward(self: "InferenceSession", *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._sess, name)(*arguments, **keywords)

    return forward


class InferenceSession(Closing):
    """Takes the place of onnxruntime.InferenceSession. `model` is the nnburst.Model behind it."""

    def __init__(
        self,
        path_or_bytes: hal.ModelSource,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        """Like the engine, it ignores keywords that it does not know."""
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = str(path_or_bytes) if is_path else None  # Libraries read this.
        reads_config = keywords.get(
            "read_config_from_model", os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"
        )
        self._sess = DriverSession(
            sess_options,
            path_or_bytes,
            read_config_from_model=bool(int(reads_config)),
            keywords={"address": keywords.get("address")},
            is_strict=False,
        )
        disabled = keywords.get("disabled_optimizers") or ()
        self._sess.initialize_session(providers, provider_options, disabled)

    @property
    def model(self) -> Model:
        return self._sess.model

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        return self._sess.run(output_names, input_feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Calls `callback(results, user_data, error)` in another thread."""
        self._sess.run_async(output_names, input_feed, callback, user_data, run_options)

    def io_binding(self) -> Any:
        allow_driver_sessions()
        return import_module("onnxruntime").IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        self._sess.run_with_iobinding(iobinding._iobinding, run_options)  # noqa: SLF001

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        names = list(output_names or (output.name for output in self.get_outputs()))
        values = self._sess.run_with_ort_values(input_dict_ort_values, names, run_options)
        return list(map(import_module("onnxruntime").OrtValue, values))

    def get_inputs(self) -> list[NodeArg]:
        return list(self._sess.inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._sess.outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._sess.overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._sess.model_meta

    def get_providers(self) -> list[str]:
        return self._sess.get_providers()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._sess.get_provider_options()

    def get_session_options(self) -> Any:
        return self._sess.session_options

    def get_profiling_start_time_ns(self) -> int:
        return self._sess.get_profiling_start_time_ns

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._sess.initialize_session(providers or ["CPUExecutionProvider"], provider_options)

    def disable_fallback(self) -> None:
        """A run that fails is never repeated on another provider, so there is nothing to do."""

    def enable_fallback(self) -> None:
        raise cannot_honour("enable_fallback()", "use nnburst.patch_onnxruntime")

    end_profiling = _forwarding("end_profiling")
    get_provider_graph_assignment_info = _forwarding("get_provider_graph_assignment_info")
    get_tuning_results = _forwarding("get_tuning_results")
    run_with_ortvaluevector = _forwarding("run_with_ortvaluevector")
    set_ep_dynamic_options = _forwarding("set_ep_dynamic_options")
    set_tuning_results = _forwarding("set_tuning_results")

    def close(self) -> None:
        self.model.close()
