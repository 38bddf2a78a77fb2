"""A call of `Model.run` with inputs on a GPU. Its results go there too."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnburst_shared.contract.elements import dtype_named
from nnburst_shared.objects.tensors import holds_numbers, is_tensor, tensor_bytes, tensor_of

from .._calls.gpu_caller import GpuCaller
from .signature import ModelSignature


class GpuRun:
    def __init__(
        self, caller: GpuCaller, signature: ModelSignature, inputs: Any, wanted: tuple[str, ...]
    ) -> None:
        self._caller, self._wanted = caller, wanted
        given = signature.named(inputs)
        on_gpu = {name: value for name, value in given.items() if _is_on_gpu(value)}
        self._device = next(iter(on_gpu.values())).device
        self._stream = sys.modules["torch"].cuda.current_stream(self._device)
        others = signature.feeds({name: given[name] for name in given.keys() - on_gpu.keys()})
        self._feeds = {name: (others | on_gpu)[name] for name in given}
        dtypes = {name: signature.numeric_dtypes.get(name) for name in on_gpu}
        is_exact = all(str(v.dtype) == f"torch.{dtypes[name]}" for name, v in on_gpu.items())
        self._shapes = caller.plan(self._feeds, wanted) if is_exact else None

    @property
    def can_stay_on_gpu(self) -> bool:
        return self._shapes is not None

    def run_on_gpu(self, deadline: int | None) -> tuple[dict[str, Any], int] | None:
        """For any thread. None if the call must go through the host after all."""
        if self._shapes is None:
            return None
        wanted = dict(zip(self._wanted, self._shapes, strict=True))
        with sys.modules["torch"].cuda.stream(self._stream):
            return self._caller.run(self._feeds, wanted, self._device.index, deadline)

    def inputs_on_host(self) -> dict[str, Any]:
        return {name: _as_array(v) if _is_on_gpu(v) else v for name, v in self._feeds.items()}

    def results_on_gpu(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Strings and structures stay as they are."""
        self._caller.learn(self._feeds, results)
        return {
            name: tensor_of(result).to(self._device)
            if type(result) is np.ndarray and holds_numbers(result)
            else result
            for name, result in results.items()
        }


def _is_on_gpu(value: Any) -> bool:
    return is_tensor(value) and value.is_cuda


def _as_array(tensor: Any) -> Any:
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    return tensor_bytes(tensor).view(dtype).reshape(tensor.shape)
