"""A HAL graph, in the terms in which its rows are followed."""

from collections.abc import Mapping

from ..rows import Operation, RowFindings, follow
from .graph import LoweringGraph, OperationCall

# Their axis says where the result gains or loses an extent of 1.
_ONLY_RESHAPE = "EXPAND_DIMS", "PACK", "SQUEEZE"
# The subgraphs of the last two are not followed.
_SIZED_BY_DATA = "BOX_WITH_NMS_LIMIT", "GENERATE_PROPOSALS", "IF", "WHILE"
_SIZES = "begin", "end", "multiples", "output_shape", "paddings", "shape", "size", "strides"


def follow_rows(
    graph: LoweringGraph, inputs: Mapping[int, int], outputs: Mapping[int, str]
) -> RowFindings:
    return follow(inputs, outputs, [_operation(graph, call) for call in graph.calls])


def _operation(graph: LoweringGraph, call: OperationCall) -> Operation:
    known = {
        spec.name: constant.ravel().tolist()
        for spec, index in call.inputs
        if spec.name in ("axis", "axes", "permutation", "time_major")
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
        sized_by=[
            index
            for spec, index in call.inputs
            if call.name in _SIZED_BY_DATA or spec.name in _SIZES
        ],
    )
