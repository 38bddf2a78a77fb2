"""JSON that any parser accepts. It has no numbers for NaN and the infinities, so they are strings.

protobuf's JSON spells them the same way, and NumPy and JavaScript's `Number` read them back.
"""

import json
import math
from collections.abc import Callable
from typing import Any

NON_FINITE: dict[str | None, float] = {
    "NaN": math.nan,
    "Infinity": math.inf,
    "-Infinity": -math.inf,
    None: math.nan,  # JavaScript and MLServer's clients write null.
}
"""What is read as a float, besides numbers."""


def dumps(value: object, default: Callable[[Any], object] | None = None, **style: Any) -> str:
    """Takes the keywords of `json.dumps`."""
    try:
        return json.dumps(value, allow_nan=False, default=default, **style)
    except ValueError:
        return json.dumps(
            _spelled(value), default=default and (lambda x: _spelled(default(x))), **style
        )


def read_floats(value: Any) -> Any:
    """Parsed JSON, with floats in place of what stands for NaN and the infinities."""
    if isinstance(value, list):
        return [item if type(item) is float else read_floats(item) for item in value]
    return NON_FINITE.get(value, value) if isinstance(value, str | None) else value


def _spelled(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list | tuple):
        return [_spelled(item) for item in value]
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    return value
