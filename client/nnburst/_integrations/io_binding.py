"""Takes the place of the native object inside onnxruntime's IOBinding, on host memory."""

from typing import Any, NamedTuple

import numpy as np

from nnburst_shared.contract.elements import name_of
from nnburst_shared.contract.errors import Error, InvalidArgumentError
from nnburst_shared.contract.types import Array
from nnburst_shared.system.raw_tensors import dtype_of_onnx_type, read_at, write_at

from .engine_errors import as_engine_error
from .engine_inputs import contiguous
from .ort_values import array_of, engine_module, native_value, native_vector
from .session_settings import cannot_honour


class _Memory(NamedTuple):
    """A tensor at an address of the caller's."""

    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    value: Any = None
    """The OrtValue that it is, if it is one."""


class DriverIoBinding:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, _Memory | None] = {}
        """None leaves the memory to the binding."""
        self._results: dict[str, Any] = {}
        self._values: dict[str, Any] = {}
        """The results that have been handed out as OrtValues. Later runs write to them."""

    def bind_input(self, name: str, source: Any, *described: Any) -> None:
        """`source` is an array, or a device followed by a type, a shape and an address."""
        if described:
            return self.bind_ortvalue_input(name, _memory(source, *described))
        spec = self._session.input_specs.get(name)
        if spec and (spec.optional or spec.dtype.hasobject or not isinstance(source, np.ndarray)):
            raise _failure(f"bind_cpu_input takes an array for a required input of numbers: {name}")
        return self.bind_ortvalue_input(name, contiguous(source))

    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        if name not in self._session.input_specs:
            raise _failure(f"Failed to find NodeArg with name: {name} in the def list")
        self._inputs[name] = value

    def bind_output(self, name: str, device: Any, *described: Any) -> None:
        _check_on_host(device.device_type() == device.cpu())
        if described and name not in (output.name for output in self._session.outputs_meta):
            raise _failure(f"Failed to find NodeArg with name: {name} in the def list")
        self._bind_output(name, _memory(device, *described) if described else None)

    def bind_ortvalue_output(self, name: str, value: Any) -> None:
        _check_on_host(value.device_name().lower() == "cpu")
        dtype = array_of(value).dtype
        self._bind_output(name, _Memory(value.data_ptr(), dtype, tuple(value.shape()), value))

    def synchronize_inputs(self) -> None:
        pass  # The host's memory has no queue to wait for.

    def synchronize_outputs(self) -> None:
        pass

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results, self._values = {}, {}, {}

    def get_outputs(self) -> Any:
        for name, memory in self._outputs.items():
            if name not in self._values:
                self._values[name] = (
                    _value(memory) if memory else native_value(name, self._result(name))
                )
        return native_vector([self._values[name] for name in self._outputs])

    def copy_outputs_to_cpu(self) -> list[Any]:
        results = map(self._result, self._outputs)
        return [result.copy() if isinstance(result, np.ndarray) else result for result in results]

    def run(self, options: Any) -> None:
        if not self._outputs:
            raise _failure("Error in execution: At least one output should be requested.")
        feeds = {n: read_at(*v[:3]) if type(v) is _Memory else v for n, v in self._inputs.items()}
        try:
            results = self._session.run(list(self._outputs), feeds, options, with_adapters=False)
        except Error as error:
            raise _failure(f"Error in execution: {error}", error) from None
        for (name, memory), result in zip(self._outputs.items(), results, strict=True):
            if memory:
                _check_fit(name, memory, result)
                write_at(memory.address, result)
                continue
            self._results[name] = result
            if (value := self._values.get(name)) and tuple(value.shape()) == result.shape:
                write_at(value.data_ptr(), result)
            else:
                self._values.pop(name, None)

    def _bind_output(self, name: str, memory: _Memory | None) -> None:
        self._outputs[name] = memory
        self._results.pop(name, None)
        self._values.pop(name, None)

    def _result(self, name: str) -> Any:
        if memory := self._outputs[name]:
            return read_at(*memory[:3])
        if name not in self._results:
            raise _failure(f"output {name!r} has no value until run_with_iobinding has succeeded")
        return self._results[name]


def allow_driver_sessions() -> None:
    """Has onnxruntime's IOBinding take the driver's sessions too. Others work as before."""
    module = engine_module()
    if isinstance(native := module.SessionIOBinding, type):

        def new_binding(session: Any) -> Any:
            return (DriverIoBinding if hasattr(session, "input_specs") else native)(session)

        module.SessionIOBinding = new_binding


def _memory(device: Any, element_type: Any, shape: Any, address: int) -> _Memory:
    _check_on_host(device.device_type() == device.cpu())
    is_number = isinstance(element_type, int)
    dtype = dtype_of_onnx_type(element_type) if is_number else np.dtype(element_type)
    memory = _Memory(address, dtype, tuple(map(int, shape)))
    if dtype.kind in "OSU" or (not address and 0 not in memory.shape):
        raise _failure("only tensors of numbers can be bound, and not at the address 0")
    return memory


def _value(memory: _Memory) -> Any:
    """An OrtValue for the caller's own memory."""
    if memory.value:
        return memory.value
    view = read_at(*memory[:3])
    if view.dtype.isbuiltin == 2:  # The engine makes views only of NumPy's own types.
        return native_value("", view)
    module = engine_module()
    host = module.OrtDevice(module.OrtDevice.cpu(), module.OrtDevice.default_memory(), 0)
    return module.OrtValue.ortvalue_from_numpy(view, host)


def _check_fit(name: str, memory: _Memory, result: Array) -> None:
    found = getattr(result, "dtype", np.dtype(object)), getattr(result, "shape", ())
    if found != (memory.dtype, memory.shape):
        raise _failure(
            f"Error in execution: output {name!r} is {name_of(found[0])} of shape {found[1]}, and "
            f"is bound as {memory.dtype} of shape {memory.shape}"
        )


def _check_on_host(is_on_host: bool) -> None:
    if not is_on_host:
        raise cannot_honour("IO binding to a device's memory", "bind the host's")


def _failure(message: str, cause: Error | None = None) -> Error:
    """The engine's IO binding raises RuntimeError for everything."""
    ours = type(cause).__mro__[hasattr(cause, "engine_class")] if cause else InvalidArgumentError
    return as_engine_error(InvalidArgumentError(message), "RuntimeError", ours)
