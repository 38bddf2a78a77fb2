"""The ways to name a model."""

import os

from nnburst_shared.errors import InvalidArgumentError

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview


class ServedName(str):
    """The name of a model that was given to `nnburst serve`."""


def resolve(model: ModelSource) -> str | bytes:
    """A form that means the same from any directory and at any later time."""
    if isinstance(model, bytes | bytearray | memoryview):
        if not len(model):
            raise InvalidArgumentError("the model given as bytes is empty")
        return bytes(model)
    if isinstance(model, ServedName):
        return model
    if isinstance(model, str) and os.sep not in model and not os.path.isfile(model):
        return ServedName(model)
    if isinstance(model, str | os.PathLike):
        # Left as it is: "link/../x" is not "x", and weights lie beside a link, not its target.
        path = os.fsdecode(model)
        return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    raise InvalidArgumentError(
        f"a model is a path, bytes or a served model's name, not {type(model).__name__}"
    )
