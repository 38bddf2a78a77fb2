"""An engine's options, in a form that means the same in the driver."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.options import EncodedOptions
from nnburst_shared.contract.types import PadValue
from nnburst_shared.proto import hal_pb2 as pb

from ._memory import Memory


def encode_sequence_options(
    state: Mapping[str, str] | None, pad: Mapping[str, PadValue] | None
) -> pb.EngineOptions:
    try:
        values = {name: _pad_value(value) for name, value in (pad or {}).items()}
        return pb.EngineOptions(state=dict((state or {}).items()), pad=values)
    except (AttributeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            "`state` is a dict from outputs' names to inputs' names, and `pad` from inputs' names "
            f"to numbers or strings: {error}"
        ) from None


def _pad_value(value: object) -> pb.PadValue:
    match value.item() if isinstance(value, np.generic) else value:
        case int(number):
            return pb.PadValue(integer=int(number))
        case float(number):
            return pb.PadValue(real=number)
        case str(text):
            return pb.PadValue(text=text)
    raise TypeError(f"got {type(value).__name__}")


@contextmanager
def shared_data(options: EncodedOptions) -> Iterator[pb.Memory | None]:
    """The pool with the options' tensors, which lasts for the block."""
    if not options.tensors:
        yield None
        return
    with Memory(options.data_size) as memory:
        for offset, array in options.tensors.items():
            memory.array(array.shape, array.dtype, offset)[...] = array
        yield pb.Memory(name=memory.name, size=memory.size)
