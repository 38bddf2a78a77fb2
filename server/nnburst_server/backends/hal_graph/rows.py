"""A HAL graph, for the search for operators that mix rows."""

from collections.abc import Mapping

from ..rows import Operation, first_mixing
from .graph import LoweringGraph, OperationCall

# Their axis says where the result gains or loses an extent of 1.
_ONLY_RESHAPE = "EXPAND_DIMS", "PACK", "SQUEEZE"


def row_mixing(graph: LoweringGraph, row_axes: Mapping[int, int]) -> str:
    return first_mixing(row_axes, (_operation(graph, call) for call in graph.calls))


def _operation(graph: LoweringGraph, call: OperationCall) -> Operation:
    known = {
        slot.name: constant.ravel().tolist()
        for slot, index in call.inputs
        if slot.name in ("axis", "axes", "permutation", "time_major")
        and (constant := graph.constants.get(index)) is not None
    }
    reads = [index for _, index in call.inputs if call.name != "RANK"]
    along = known.get("axis", known.get("axes", []))
    if "time_major" in known:
        along = [0 if any(known["time_major"]) else 1]
    return Operation(
        call.name,
        reads,
        call.outputs,
        () if call.name in _ONLY_RESHAPE else along,
        len(graph.operands[reads[0]].dimensions) if reads else 0,
        permutation=known.get("permutation"),
    )
