"""A device's context: it owns the capabilities, and makes the tensors, queues and operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from nnburst_shared.contract.errors import GeneralFailureError, InvalidArgumentError
from nnburst_shared.system.weak_bag import WeakBag

from ..tensors import FactoryRegistry, TensorHandle, TensorHandleFactory, TensorInfo
from .activations import Activation

Capabilities = dict[str, Any]
"""A device's capabilities. The values must be ones that JSON can hold."""
_Made = TypeVar("_Made")


class Queue:
    """Work runs in the order of its submission."""

    def finish(self) -> None:
        """Waits for all submitted work. On the CPU, work is done as it is submitted."""


Operator = Callable[[Queue, TensorHandle, TensorHandle], None]
"""Submits work from a source tensor to a destination."""


class Context(ABC):
    factory: TensorHandleFactory
    activation_dtypes: tuple[type[np.generic], ...]

    def __init__(self) -> None:
        self._made: WeakBag[object] = WeakBag()
        self._closed = False

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @abstractmethod
    def register_factories(self, registry: FactoryRegistry) -> None: ...

    def create_tensor(self, info: TensorInfo, allocate: bool = True) -> TensorHandle:
        if min(info.shape, default=0) < 0:
            raise InvalidArgumentError(f"a tensor cannot have the shape {info.shape}")
        tensor = self._track(TensorHandle(self.factory, info))
        if allocate:
            tensor.allocate()
        return tensor

    def create_queue(self) -> Queue:
        return self._track(self._new_queue())

    def create_activation(
        self,
        source: TensorInfo,
        destination: TensorInfo,
        activation: Activation,
        validate_only: bool = False,
    ) -> Operator | None:
        """Raises InvalidArgumentError if the device lacks it. `validate_only` only checks."""
        if source != destination or source.dtype.type not in self.activation_dtypes:
            raise InvalidArgumentError(
                f"{self.factory.target} has no activation from {source} to {destination}"
            )
        return None if validate_only else self._track(self._new_activation(activation))

    def close(self) -> None:
        """Raises while any of the context's tensors, queues or operators is alive."""
        if any(self._made):
            raise GeneralFailureError("the context still has tensors, queues or operators")
        self._closed = True

    @abstractmethod
    def _new_queue(self) -> Queue: ...

    @abstractmethod
    def _new_activation(self, activation: Activation) -> Operator: ...

    def _track(self, made: _Made) -> _Made:
        if self._closed:
            raise GeneralFailureError("the context is closed")
        self._made.add(made)
        return made
