"""A program's stored tensors. Several may be views of one memory, and copies keep it so."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch

from nnburst_shared.contract.types import Array

from ...tensors.weights import Weight, check_weight
from .arrays import as_tensor, numpy_dtype

_Key = TypeVar("_Key")


class Weights:
    """Describes each, and knows the arguments that it is. Tied weights are several."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        stored = {**program.state_dict, **program.constants}
        self._described: dict[str, Weight] = {}
        self._positions: dict[str, list[int]] = {}
        places: dict[Hashable, dict[Hashable, list[int]]] = {}
        for position, spec in enumerate(program.graph_signature.input_specs):
            if spec.target in stored and _is_plain(tensor := stored[spec.target]):
                with suppress(TypeError):  # NumPy has no such type.
                    weight = Weight(numpy_dtype(tensor.dtype), tuple(tensor.shape))
                    place = tensor.storage_offset(), tensor.stride(), weight
                    tied = places.setdefault(_memory(tensor), {}).setdefault(place, [])
                    tied.append(position)
                    self._described[spec.target], self._positions[spec.target] = weight, tied
        shared = (views.values() for views in places.values() if len(views) > 1)
        self.entangled = {position for views in shared for tied in views for position in tied}
        """Those whose memory another weight views differently. They must not be converted."""

    def place(self, weights: Mapping[str, Array]) -> list[tuple[int, Array]]:
        """Checks them, and returns each with the position of an argument that it is for."""
        for name, array in weights.items():
            check_weight(name, Weight(array.dtype, array.shape), self._described)
        return [(at, array) for name, array in weights.items() for at in self._positions[name]]

    def replace(self, arguments: Sequence[Any], weights: Mapping[str, Array]) -> list[Any]:
        """New arguments. Each keeps its precision and layout, which may not be the file's."""
        arrays = self.place(weights)
        named = {position for position, _ in arrays}
        new = copy_tensors(sharing_memory(arguments, named), overwritten=named)
        for position, array in arrays:
            if _is_expanded(new[position]):
                new[position] = torch.empty_like(new[position])
            new[position].copy_(as_tensor(array))
        return [new.get(position, value) for position, value in enumerate(arguments)]


def sharing_memory(arguments: Sequence[Any], positions: Collection[int]) -> dict[int, Any]:
    """The arguments at these positions, and all others in the same memory."""
    memories = {_memory(arguments[position]) for position in positions}
    return {at: value for at, value in enumerate(arguments) if _memory(value) in memories}


def copy_tensors(
    tensors: Mapping[_Key, torch.Tensor],
    device: torch.device | None = None,
    overwritten: Collection[_Key] = (),
) -> dict[_Key, torch.Tensor]:
    """Copies with the same strides. Those that will be `overwritten` may get no values."""
    unread = {_memory(tensors[key]) for key in overwritten if _fills_memory(tensors[key])}
    storages, copies = {}, {}
    for key, tensor in tensors.items():
        target = device or tensor.device
        if not _is_plain(tensor):
            copies[key] = tensor.detach().to(target, copy=True)
            continue
        if (memory := _memory(tensor)) not in storages:
            old = tensor.untyped_storage()
            storages[memory] = _new_storage(old.nbytes(), target)
            if memory not in unread:
                storages[memory].copy_(old)
        place = storages[memory], tensor.storage_offset(), tensor.shape, tensor.stride()
        copies[key] = torch.empty(0, dtype=tensor.dtype, device=target).set_(*place)
    return copies


def can_overwrite(tensors: Sequence[torch.Tensor], others: Iterable[Any]) -> bool:
    """Whether they take any values, and none of the others would see them."""
    are_private = {*map(_memory, tensors)}.isdisjoint(map(_memory, others))
    return are_private and not any(map(_is_expanded, tensors))


def _new_storage(size: int, device: torch.device) -> torch.UntypedStorage:
    """A storage's own constructor would keep the GIL while it waits for room on a GPU."""
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def _is_plain(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_lazy = value.is_conj() or value.is_neg()
    return value.layout == torch.strided and not (value.is_quantized or is_lazy)


def _memory(value: Any) -> Hashable:
    address = _is_plain(value) and value.untyped_storage().data_ptr()
    return (value.device, address) if address else id(value)


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(
        n > 1 and not stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _fills_memory(tensor: torch.Tensor) -> bool:
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes()) and not _is_expanded(tensor)
