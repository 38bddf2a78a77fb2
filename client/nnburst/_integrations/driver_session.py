"""Takes the place of the native object inside onnxruntime's InferenceSession.

The engine's own Python classes then work unchanged around it, with their subclasses and checks.
"""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from typing import Any, NoReturn

import numpy as np

from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.contract.types import TensorSpec

from .. import hal
from .._api.coercion import coerce
from .._api.model import Model
from .descriptions import AssignedNode, AssignedSubgraph, ModelMetadata, node_arg
from .engine_errors import as_engine_error
from .engine_inputs import as_engine_takes, contiguous
from .io_binding import DriverIoBinding
from .ort_values import array_of, engine_module, is_value, native_value, native_vector
from .run_settings import SessionModel, read_run_options
from .session_loading import load_session
from .session_settings import (
    CPU,
    cannot_honour,
    default_session_options,
    list_providers,
    read_session_options,
)

_MOST_RUN_OPTIONS = 16
_ASSIGNMENT_KEY = "session.record_ep_graph_assignment_info"


class DriverSession:
    """`keywords` are `load`'s. A session that is not strict also takes what `Model.run` does."""

    model: Model

    def __init__(
        self,
        options: Any,
        source: hal.ModelSource,
        is_path: bool = True,
        read_config_from_model: bool = False,
        *,
        keywords: Mapping[str, Any],
        is_strict: bool = True,
    ) -> None:
        self._options = options
        self._source = source
        self._keywords = keywords
        self._is_strict = is_strict
        self._settings = read_session_options(options)
        if read_config_from_model:
            self._settings.options["read_config_from_model"] = True

    def initialize_session(
        self, providers: Any, provider_options: Any, disabled_optimizers: Iterable[str] = ()
    ) -> None:
        if listed := list_providers(providers, provider_options):
            self._settings = self._settings._replace(providers=listed)
        if disabled := sorted(disabled_optimizers):
            self._settings.options["disabled_optimizers"] = disabled
        try:
            self._load()
        except Error as error:
            is_missing = isinstance(self._source, str | os.PathLike) and not os.path.exists(
                self._source
            )
            name = "NoSuchFile" if is_missing and isinstance(error, InvalidArgumentError) else ""
            # For a ValueError the engine's Python class prints a banner, and tries again.
            is_engines = name or "[ONNXRuntimeError]" in str(error)
            ours = Error if self._is_strict and is_engines else None
            raise as_engine_error(error, name, ours) from None

    def run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        options: Any = None,
        with_adapters: bool = True,
    ) -> list[Any]:
        try:
            for name, value in feeds.items():
                if type(value) is not np.ndarray or value.dtype is not self._plain_dtypes.get(name):
                    feeds = self._converted(feeds)
                    break
            if options is None:
                results = self.model.run(feeds, outputs=names or None)
            else:
                hint, parameters = read_run_options(options)
                feeds = {**feeds, **parameters} if with_adapters else feeds
                results = self._caller(hint).run_until_terminated(feeds, names or None, options)
        except Error as error:
            raise as_engine_error(error) from None
        return [results[name] for name in names or results]

    def run_async(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        options: Any = None,
    ) -> None:
        def work() -> None:
            try:
                results, complaint = self.run(names, feeds, options), ""
            except Exception as error:
                results, complaint = [], str(error)
            callback(results, user_data, complaint)

        try:  # The engine converts before it returns, and copies what is not contiguous.
            feeds = {n: contiguous(value) for n, value in self._converted(feeds).items()}
        except Error as error:
            if isinstance(error, RuntimeError):
                raise
            feeds = dict(feeds)  # The callback gets this error.
        threading.Thread(target=work).start()

    def run_with_iobinding(self, binding: DriverIoBinding, options: Any = None) -> None:
        binding.run(options)

    def run_with_ort_values(self, feeds: Mapping[str, Any], names: list[str], options: Any) -> Any:
        return native_vector(list(map(native_value, names, self.run(names, feeds, options))))

    def run_with_ortvaluevector(
        self,
        options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        names: list[str],
        fetches: Any,
        devices: Sequence[Any],
    ) -> None:
        if len(fetches) or any(device.device_type() != device.cpu() for device in devices):
            raise cannot_honour("fetches that are given, or on a device", "use io_binding")
        for value in self.run_with_ort_values(
            dict(zip(feed_names, feeds, strict=True)), names, options
        ):
            fetches.push_back(value)

    @property
    def session_options(self) -> Any:
        return default_session_options() if self._options is None else self._options

    @property
    def input_meminfos(self) -> list[Any]:
        return [_host_memory() for _ in self.inputs_meta]

    @property
    def output_meminfos(self) -> list[Any]:
        return [_host_memory() for _ in self.outputs_meta]

    @property
    def input_epdevices(self) -> list[Any]:
        hosts = (device for device in engine_module().get_ep_devices() if device.ep_name == CPU)
        return [next(hosts, None)] * len(self.inputs_meta)

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._providers.items()}

    def get_provider_graph_assignment_info(self) -> list[AssignedSubgraph]:
        if self._settings.options.get(_ASSIGNMENT_KEY) != "1":
            error = InvalidArgumentError(f"the config entry {_ASSIGNMENT_KEY!r} must be set to '1'")
            raise as_engine_error(error, "Fail")
        parts = self._call_engine("get_provider_graph_assignment_info")
        return [AssignedSubgraph(name, [*map(AssignedNode._make, nodes)]) for name, nodes in parts]

    def end_profiling(self) -> str:
        if not self.get_profiling_start_time_ns:
            return ""
        path: str = self._call_engine("end_profiling")
        # The driver was given an absolute path, and the engine would return the caller's own.
        prefix = self._settings.options.get("profile_file_prefix", "")
        return path and os.path.join(os.path.dirname(prefix), os.path.basename(path))

    def get_tuning_results(self) -> list[Any]:
        return [] if self._runs_on_cpu_only else list(self._call_engine("get_tuning_results"))

    def set_tuning_results(self, results: list[Any], error_on_invalid: bool = False) -> None:
        if error_on_invalid and results:
            raise cannot_honour("error_on_invalid")
        self._load_again_with("set_tuning_results", results)

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        earlier = self._settings.options.get("set_ep_dynamic_options", {})
        self._load_again_with("set_ep_dynamic_options", {**earlier, **options})

    def create_ortvalue_from_shape_and_type(self, shape: Any, kind: Any, device: Any) -> Any:
        if device.device_type() != device.cpu():
            raise cannot_honour("an OrtValue in a device's memory", "use the host's")
        make = import_module("onnxruntime").OrtValue.ortvalue_from_shape_and_type
        return make(shape, kind)._get_c_value()  # noqa: SLF001

    create_ortvalue_from_shape_and_onnx_type = create_ortvalue_from_shape_and_type

    def is_webgpu_graph_capture_enabled(self) -> bool:
        return False

    def webgpu_context_id(self) -> int:
        return -1

    def release_captured_graph(self, annotation: int) -> None:
        pass  # A graph is captured only on a device's memory, which cannot be bound.

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"nnburst cannot honour the session's {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_callers": {}, "_options": None}

    @cached_property
    def input_specs(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self._caller(b"").all_inputs}

    @cached_property
    def _plain_dtypes(self) -> dict[str, np.dtype[Any]]:
        """Arrays of these need no conversion."""
        specs = self.input_specs.values()
        return {s.name: np.dtype(s.dtype.type) for s in specs if not s.dtype.hasobject}

    @property
    def _runs_on_cpu_only(self) -> bool:
        return set(self._providers) <= {CPU, "AzureExecutionProvider"}

    def _load(self) -> None:
        self.model, listed = load_session(self._source, self._settings, self._keywords)
        self._callers: dict[bytes, SessionModel] = {}
        facts, specs = self._caller(b"").facts, self._caller(b"").all_inputs
        started = facts.get("providers", {})
        self._providers: dict[str, dict[str, str]] = (
            listed | started if started.keys() <= {CPU} else started
        )
        self.get_profiling_start_time_ns: int = facts.get("profiling_start_ns", 0)
        self.model_meta = ModelMetadata(**self.model.metadata)
        describe = partial(node_arg, structure_shapes=facts.get("structure_shapes", {}))
        self.outputs_meta = list(map(describe, self.model.outputs))
        self.inputs_meta = [describe(s) for s in specs if s.value_type or not s.optional]
        self.overridable_initializers = [
            describe(s) for s in specs if s.optional and not s.value_type
        ]

    def _load_again_with(self, option: str, value: object) -> None:
        """As an option it reaches no other client's session, and outlasts a crash."""
        if value and not self._runs_on_cpu_only:  # The CPU's provider takes no notice of either.
            self._settings.options[option], earlier = value, self._caller(b"")
            self._load()
            self._caller(b"").take_place_of(earlier, f"did not outlast {option}")

    def _converted(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        converted = {}
        for name, value in feeds.items():
            spec = self.input_specs.get(name)
            if value is not None:
                value = array_of(value) if is_value(value) else value
                converted[name] = self._convert(spec, value) if spec else value
            elif spec and not spec.optional:
                raise as_engine_error(InvalidArgumentError(f"input {name!r} is None"), "Fail")
        return converted

    def _convert(self, spec: TensorSpec, value: Any) -> Any:
        if not self._is_strict and not spec.dtype.hasobject and not isinstance(value, list):
            with suppress(Error):  # Where the engine takes these at all, the two agree.
                return coerce(spec, value)
        try:
            return as_engine_takes(spec, value)
        except Error:
            if not self._is_strict and spec.dtype.hasobject:
                with suppress(Error):
                    return value if spec.value_type else coerce(spec, value)
            raise

    def _caller(self, hint: bytes) -> SessionModel:
        if not (caller := self._callers.get(hint)):
            if len(self._callers) >= _MOST_RUN_OPTIONS:
                self._callers = {}
            caller = self._callers[hint] = SessionModel(self.model, hint)
        return caller

    def _call_engine(self, function: str) -> Any:
        try:
            return self._caller(b"").call_engine(function)
        except Error as error:
            raise as_engine_error(error) from None


def _host_memory() -> Any:
    engine = engine_module()
    arena, default = engine.OrtAllocatorType.ORT_ARENA_ALLOCATOR, engine.OrtMemType.DEFAULT
    return engine.OrtMemoryInfo("Cpu", arena, 0, default)
