from collections.abc import Callable
from typing import Any

import numpy as np

class Copier:
    def __init__(
        self,
        places: tuple[tuple[str, np.dtype[Any], int, memoryview], ...],
        inputs: int,
        empty_results: dict[str, None],
        new_array: Callable[..., Any],
        new_large_array: Callable[..., Any],
        array_type: type,
        shared_type: type,
        /,
    ) -> None: ...
    def copy_in(self, inputs: object, /) -> bytes | None: ...
    def copy_out(self, shapes: bytes, /) -> dict[str, Any]: ...
