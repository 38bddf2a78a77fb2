"""Loads the state of an update into the object."""

import copy
import os
import sys
from collections.abc import MutableMapping
from typing import Any

import numpy as np

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.objects.state_files import read_state
from nnburst_shared.objects.tensors import is_plain_tensor, is_tensor
from nnburst_shared.system.mapped_files import MappedFiles

from ...tensors.weights import Weight, check_weight

State = MutableMapping[str, Any]


class StateLoader:
    def __init__(self, built: Any) -> None:
        self._built = built
        self._mapped = MappedFiles(2)

    def load(self, path: str) -> bool:
        """Returns whether only the values of tensors have changed, where they were.

        If it raises, the object is as it was, as far as that can be brought about.
        """
        built, module = self._built, getattr(sys.modules.get("torch.nn"), "Module", None)
        if not callable(method := getattr(built, "load_state_dict", None)):
            raise InvalidArgumentError(
                f"the object, a {type(built).__name__}, has no load_state_dict; give it one, or "
                "publish it anew"
            )
        descriptor = os.open(path, os.O_RDWR)
        try:
            state = read_state(self._mapped.of(descriptor))
            if module and getattr(method, "__func__", None) is module.load_state_dict:
                return _load_into_module(built, state)
            _load_by_own_method(built, state)
        except InvalidArgumentError:
            raise
        except BaseException as error:
            raise InvalidArgumentError(f"the object refused the state: {error!r:.2000}") from None
        finally:
            os.close(descriptor)
        return False


def _load_into_module(module: Any, state: State) -> bool:
    """PyTorch copies all that fits before it raises, so everything is checked first."""
    own = module.state_dict()
    for key, value in state.items():
        if not is_tensor(present := own.get(key)) and key in own:
            state[key] = _private(value)
            continue
        if not is_tensor(value):
            state[key] = value = sys.modules["torch"].as_tensor(value)
        if key not in own or (value.shape, value.dtype) != (present.shape, present.dtype):
            check_weight(key, _described(value), {k: _described(v) for k, v in own.items()})
        if key.endswith("_extra_state"):  # The module keeps it.
            state[key] = value.clone()
    places = _places_on_gpu(own)
    own.update(state)  # An update may have only some of the weights.
    module.load_state_dict(own) if len(own) == len(state) else module.load_state_dict(state, False)
    has_only_tensors = not any(key.endswith("_extra_state") for key in state)
    return bool(places) and has_only_tensors and places == _places_on_gpu(module.state_dict())


def _places_on_gpu(state: State) -> list[int]:
    return [
        value.data_ptr() for value in state.values() if is_plain_tensor(value) and value.is_cuda
    ]


def _load_by_own_method(built: Any, state: State) -> None:
    for key, value in state.items():
        state[key] = _private(value)
    earlier = None
    if callable(getattr(built, "state_dict", None)):
        earlier = copy.deepcopy(built.state_dict())
    try:
        built.load_state_dict(state)
    except BaseException:
        if earlier is not None:
            built.load_state_dict(earlier)
        raise


def _private(value: Any) -> Any:
    """The file is written again by a later update."""
    return (
        value.clone() if is_tensor(value) else value.copy() if type(value) is np.ndarray else value
    )


def _described(value: Any) -> Weight:
    dtype: Any = str(getattr(value, "dtype", "")).removeprefix("torch.")
    return Weight(dtype, tuple(getattr(value, "shape", ())))
