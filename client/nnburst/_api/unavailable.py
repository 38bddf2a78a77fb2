"""Stands in for what nnburst cannot import in a worker whose environment lacks its dependencies.

So the object's module can still be imported there, even if it also shares the object.
"""

from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.objects import hosting


class Unavailable:
    def __init__(self, name: str, cause: Exception) -> None:
        self._name = name
        self._message = (
            f"nnburst.{name} cannot be used in this object's environment ({cause}); "
            "install nnburst there too"
        )

    def __call__(self, *_: object, **__: object) -> Any:
        if self._name == "share" and hosting.importing:
            return self  # As with wait=False, only a use of the proxy fails.
        raise InvalidArgumentError(self._message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not name.startswith("__nnburst"):  # Libraries probe for these.
            raise AttributeError(name)
        raise InvalidArgumentError(self._message)
