"""Keeps a stream's state in the memory of the CUDA provider's device."""

from collections.abc import Mapping, Sequence

import onnxruntime as ort

from nnburst_shared.contract.types import ExecutionConfig

from ..capture_gate import gate
from ..runner import Runner, RunnerOutputs, Value
from .session import run_error
from .settings import run_settings


class _OnDevice:
    def __init__(self, value: ort.OrtValue) -> None:
        self.value = value
        self.shape = tuple(value.shape())
        self.nbytes = value.tensor_size_in_bytes()


class DeviceRunner(Runner):
    """For a model that does not batch. The engine cannot stack tensors on its device."""

    def __init__(
        self,
        session: ort.InferenceSession,
        device: tuple[str, int],
        outputs: RunnerOutputs,
        config: ExecutionConfig,
    ) -> None:
        self._session = session
        self._outputs = outputs
        self._places = dict.fromkeys(outputs.read, ("cpu", 0)) | dict.fromkeys(outputs.kept, device)
        self._options, _ = run_settings(config)

    def run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        with gate:
            return self._run(feeds)

    def _run(self, feeds: Mapping[str, Value]) -> Sequence[Value]:
        binding = self._session.io_binding()
        try:
            for name, value in feeds.items():
                if isinstance(value, _OnDevice):
                    binding.bind_ortvalue_input(name, value.value)
                else:
                    binding.bind_cpu_input(name, value)
            for name, place in self._places.items():
                binding.bind_output(name, *place)
            self._session.run_with_iobinding(binding, self._options)
            binding.synchronize_outputs()
            results = dict(zip(self._places, binding.get_outputs(), strict=True))
            read = [results[name].numpy().copy() for name in self._outputs.read]
        except Exception as error:
            raise run_error(error, feeds) from None
        return [*read, *(_OnDevice(results[name]) for name in self._outputs.kept)]

    def cancel(self) -> None:
        self._options.terminate = True
