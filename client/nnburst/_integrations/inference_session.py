"""onnxruntime's InferenceSession, with the model in the driver."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from nnburst_shared.contract.devices import device_name
from nnburst_shared.contract.elements import name_of
from nnburst_shared.contract.errors import DeviceUnavailableError, InvalidArgumentError
from nnburst_shared.contract.types import UNKNOWN, Array, TensorSpec
from nnburst_shared.system.closing import Closing

from .. import hal
from .._api.model import load
from . import session_settings as settings

_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double", "float8_e8m0fnu": "float8e8m0"}


class NodeArg(NamedTuple):
    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    custom_metadata_map: dict[str, str] = field(default_factory=dict)
    description: str = ""
    domain: str = ""
    graph_description: str = ""
    graph_name: str = ""
    producer_name: str = ""
    version: int = 0


def _refusing(name: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise InvalidArgumentError(
            f"nnburst cannot honour {name}(), since the model is in another process; {instead}"
        )

    return refuse


class InferenceSession(Closing):
    """Takes the place of onnxruntime.InferenceSession. `model` is the nnburst.Model behind it."""

    def __init__(
        self,
        path_or_bytes: hal.ModelSource,
        sess_options: Any = None,
        providers: settings.Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **keywords: Any,
    ) -> None:
        self._address = keywords.pop("address", None)
        settings.check_keywords(keywords)
        self._source = path_or_bytes
        self._session_options = sess_options
        self._open(providers, provider_options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Array]:
        if run_options is not None:
            settings.check_run_options(run_options)
        # An OrtValue has no __array__.
        feeds = {n: v.numpy() if hasattr(v, "is_tensor") else v for n, v in input_feed.items()}
        results = self.model.run(feeds, outputs=output_names or None)
        return [results[name] for name in output_names or results]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Calls `callback(results, user_data, error)` in another thread."""

        def work() -> None:
            try:
                results, complaint = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                results, complaint = [], str(error)
            callback(results, user_data, complaint)

        threading.Thread(target=work).start()

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self.model.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self.model.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_node_arg, self.model.optional_inputs))

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**self._metadata)

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._providers.items()}

    def get_session_options(self) -> Any:
        return (
            settings.default_session_options()
            if self._session_options is None
            else self._session_options
        )

    def set_providers(
        self,
        providers: settings.Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._open(providers, provider_options)

    def disable_fallback(self) -> None:
        """A run that fails is never repeated on another provider, so there is nothing to do."""

    enable_fallback = _refusing("enable_fallback", "catch the error and call set_providers")
    io_binding = _refusing("io_binding", "use session.model.bind")
    run_with_iobinding = _refusing("run_with_iobinding", "use session.model.bind")
    run_with_ort_values = _refusing("run_with_ort_values", "use run")
    run_with_ortvaluevector = _refusing("run_with_ortvaluevector", "use run")
    end_profiling = _refusing("end_profiling", "profile with onnxruntime itself")
    get_profiling_start_time_ns = _refusing("get_profiling_start_time_ns", "use onnxruntime")
    get_tuning_results = _refusing("get_tuning_results", "tune with onnxruntime itself")
    set_tuning_results = _refusing("set_tuning_results", "tune with onnxruntime itself")
    set_ep_dynamic_options = _refusing("set_ep_dynamic_options", "use set_providers")

    def close(self) -> None:
        self.model.close()

    def _open(
        self,
        providers: settings.Providers | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
    ) -> None:
        """Loads on the first provider that works. Like the engine, it warns of the others."""
        threads, options = settings.engine_options(self._session_options)
        listed = settings.list_providers(providers, provider_options)
        with hal.connect(self._address) as connection:
            for provider, given in listed.items():
                try:
                    if device_name(provider) not in connection.device_names:
                        raise DeviceUnavailableError(f"the driver has no provider {provider!r}")
                    self.model = load(
                        self._source,
                        address=self._address,
                        device=provider,
                        threads=threads,
                        options=options | ({"provider_options": given} if given else {}),
                    )
                    break
                except DeviceUnavailableError as error:
                    if provider == settings.CPU:
                        raise
                    warnings.warn(f"{error}; trying the next provider", stacklevel=3)
        self._metadata = self.model.metadata
        self._providers = {name: listed[name] for name in (provider, settings.CPU)}


def _node_arg(spec: TensorSpec) -> NodeArg:
    name = name_of(spec.dtype)
    names = spec.dimension_names or [""] * len(spec.shape or ())
    return NodeArg(
        spec.name,
        f"tensor({_ONNX_TYPE_NAMES.get(name, name.replace('float8_', 'float8'))})",
        [n or None if e == UNKNOWN else e for e, n in zip(spec.shape or (), names, strict=True)],
    )
