"""Plain numbers for the symbolic extents that an export has recorded. No I/O."""

from typing import Any

import torch

_WITHOUT_EXAMPLE = 2
_PLAIN_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def number(value: Any, symbols: int | None = None) -> Any:
    """Its value in the export's example, or with every symbol equal to `symbols`."""
    if not (plain := _PLAIN_TYPES.get(type(value))):
        return value
    # Comparing or converting the number itself would add a guard to the program.
    if symbols is None and value.node.hint is not None:
        return plain(value.node.hint)
    expression = value.node.expr
    return plain(
        expression.subs(dict.fromkeys(expression.free_symbols, symbols or _WITHOUT_EXAMPLE))
    )
