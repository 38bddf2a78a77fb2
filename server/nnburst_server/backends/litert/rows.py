"""A .tflite graph, in the terms in which its rows are followed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..rows import Operation, RowAxes, RowFindings, follow

# Each has its axes as its second input.
_ALONG_AXES = {
    *("ARG_MAX", "ARG_MIN", "CUMSUM", "MEAN", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX"),
    *("REDUCE_MIN", "REDUCE_PROD", "REVERSE_V2", "SUM"),
}
_ALONG_THE_LAST_AXIS = {"BATCH_MATMUL", "L2_NORMALIZATION", "LOG_SOFTMAX", "SOFTMAX", "TOPK_V2"}
_SIZED_BY_DATA = {"NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "UNIQUE", "WHERE"}
_FIRST_SIZING_INPUT = {
    **dict.fromkeys((*_SIZED_BY_DATA, "FILL", "RANGE"), 0),
    **dict.fromkeys(("BROADCAST_TO", "PAD", "RESHAPE", "SEGMENT_SUM", "SLICE", "SPLIT_V"), 1),
    **dict.fromkeys(("STRIDED_SLICE", "TILE", "TOPK_V2"), 1),
}
"""From this input on, their values decide the result's extents."""


def follow_rows(
    content: bytes, signature: str, indices: Sequence[Mapping[str, int]], axes: RowAxes
) -> RowFindings:
    """`indices` has the numbers among the tensors of the inputs, and of the outputs."""
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(content)
    signed = {entry.signatureKey: entry.subgraphIndex for entry in model.signatureDefs or ()}
    subgraph = signed.get(signature.encode(), 0)
    graph, known = model.subgraphs[subgraph], vars(schema.BuiltinOperator)
    by_code = {code: name for name, code in known.items()}
    names = [
        by_code.get(max(c.builtinCode, c.deprecatedBuiltinCode), "") for c in model.operatorCodes
    ]
    # Their graphs are not followed, so any of the model's operators may be in them.
    control_flow = {} if _SIZED_BY_DATA.isdisjoint(names) else {"IF": 0, "WHILE": 0}
    first_sizing = _FIRST_SIZING_INPUT | control_flow

    def numbers(index: int) -> list[int]:
        tensor = graph.tensors[index]
        data = model.buffers[tensor.buffer].data
        kind = np.int64 if tensor.type == schema.TensorType.INT64 else np.int32
        return [] if data is None else np.frombuffer(data, kind).tolist()

    def describe(operator: Any) -> Operation:
        name, writes = names[operator.opcodeIndex], [*operator.outputs]
        reads = [] if operator.inputs is None else [*operator.inputs]
        if name in ("RANK", "SHAPE"):
            return Operation(name, (), writes, measures=reads)
        shape = graph.tensors[reads[0]].shape if reads else None
        options, along = operator.builtinOptions, []
        if name in _ALONG_AXES:
            along = numbers(reads[1])
        elif name in _ALONG_THE_LAST_AXIS:
            along = [-2 if getattr(options, "adjX", False) else -1]
        elif name == "CONCATENATION":
            along = [getattr(options, "axis", 0)]
        return Operation(
            name,
            reads,
            writes,
            along,
            0 if shape is None else len(shape),
            permutation=numbers(reads[1]) if name == "TRANSPOSE" else None,
            sized_by=reads[first_sizing.get(name, len(reads)) :],
        )

    inputs, outputs = indices
    return follow(
        {inputs[name]: axis for name, axis in axes.inputs.items()},
        {outputs[name]: name for name in axes.outputs},
        list(map(describe, graph.operators or ())),
    )
