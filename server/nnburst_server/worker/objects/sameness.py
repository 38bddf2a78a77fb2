"""Whether two results differ only by rounding. No I/O."""

import pickle
import sys
from typing import Any

import numpy as np

from nnburst_shared.objects.modes import Modes
from nnburst_shared.objects.nesting import is_table
from nnburst_shared.objects.tensors import is_tensor

from ..handling.rounding import TF32_EPSILON, agree


def is_same(alone: Any, together: Any, modes: Modes) -> bool:
    epsilons = [0.0]
    if torch := sys.modules.get("torch"):
        casts = [getattr(torch, str(dtype)) for dtype in (modes or ())[2:] if dtype]
        epsilons += [torch.finfo(dtype).eps for dtype in casts]
        epsilons.append(TF32_EPSILON * torch.cuda.is_initialized())
    return _is_same(alone, together, max(epsilons))


def _is_same(one: Any, other: Any, epsilon: float) -> bool:
    if type(one) is not type(other):
        return False
    if is_tensor(one):
        if one.is_floating_point():
            epsilon = max(epsilon, sys.modules["torch"].finfo(one.dtype).eps)
            one, other = one.double(), other.double()
        one, other = one.numpy(force=True), other.numpy(force=True)
    elif is_table(one):
        one, other = one.to_numpy(), other.to_numpy()
    if isinstance(one, np.ndarray) and one.dtype.hasobject:
        one, other = one.tolist(), other.tolist()
    is_sequence = isinstance(one, list | tuple)
    is_numbers = is_sequence and {type(item) for item in (*one, *other)} == {float}
    if is_numbers or isinstance(one, np.ndarray | np.generic | float):
        return agree([np.asarray(one)], [np.asarray(other)], epsilon)
    if is_sequence:
        return len(one) == len(other) and all(map(_is_same, one, other, [epsilon] * len(one)))
    if isinstance(one, dict):
        return _is_same(list(one.items()), list(other.items()), epsilon)
    if hasattr(one, "__dict__") and not isinstance(one, type):
        return _is_same(vars(one), vars(other), epsilon)
    return bool(one == other) or pickle.dumps(one) == pickle.dumps(other)
