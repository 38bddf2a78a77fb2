"""Facts about a .tflite file that the interpreter does not tell."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..rows import Operation, first_mixing

# Each has its axes as its second input.
_ALONG_AXES = {
    *("ARG_MAX", "ARG_MIN", "CUMSUM", "MEAN", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX"),
    *("REDUCE_MIN", "REDUCE_PROD", "REVERSE_V2", "SUM"),
}
_ALONG_THE_LAST_AXIS = {"BATCH_MATMUL", "L2_NORMALIZATION", "LOG_SOFTMAX", "SOFTMAX", "TOPK_V2"}


class Facts(NamedTuple):
    has_state: bool
    operators: int
    has_fixed_shapes: bool
    """Whether the shapes of its inputs settle all others, whatever the values."""


def inspect(content: bytes) -> Facts:
    from ai_edge_litert import schema_py_generated as schema

    model, operator, kind = (
        schema.Model.GetRootAs(content),
        schema.BuiltinOperator,
        schema.TensorType,
    )
    graphs = [model.Subgraphs(i) for i in range(model.SubgraphsLength())]
    entries = map(model.OperatorCodes, range(model.OperatorCodesLength()))
    codes = {max(entry.BuiltinCode(), entry.DeprecatedBuiltinCode()) for entry in entries}
    tensors = [graph.Tensors(i) for graph in graphs for i in range(graph.TensorsLength())]
    has_state = operator.VAR_HANDLE in codes or any(tensor.IsVariable() for tensor in tensors)
    # Shapes are computed in these types.
    computes_integers = any(
        tensor.Type() in (kind.INT32, kind.INT64)
        and not model.Buffers(tensor.Buffer()).DataLength()
        for tensor in tensors
    )
    is_open = computes_integers or len(graphs) > 1 or codes & {operator.CUSTOM, operator.RANGE}
    return Facts(has_state, sum(graph.OperatorsLength() for graph in graphs), not is_open)


def row_mixing(
    content: bytes, subgraph: int, indices: Mapping[str, int], row_axes: Mapping[str, int]
) -> str:
    """`indices` has each input's number among the tensors."""
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(content)
    graph, names = (
        model.subgraphs[subgraph],
        {v: k for k, v in vars(schema.BuiltinOperator).items()},
    )

    def numbers(index: int) -> list[int]:
        tensor = graph.tensors[index]
        data = model.buffers[tensor.buffer].data
        kind = np.int64 if tensor.type == schema.TensorType.INT64 else np.int32
        return [] if data is None else np.frombuffer(data, kind).tolist()

    def describe(operator: Any) -> Operation:
        code = model.operatorCodes[operator.opcodeIndex]
        name = names.get(max(code.builtinCode, code.deprecatedBuiltinCode), "")
        reads = [] if name in ("RANK", "SHAPE") or operator.inputs is None else [*operator.inputs]
        shape = graph.tensors[reads[0]].shape if reads else None
        options, along = operator.builtinOptions, []
        if name in _ALONG_AXES:
            along = numbers(reads[1])
        elif name in _ALONG_THE_LAST_AXIS:
            along = [-2 if getattr(options, "adjX", False) else -1]
        elif name == "CONCATENATION":
            along = [getattr(options, "axis", 0)]
        permutation = numbers(reads[1]) if name == "TRANSPOSE" else None
        rank = 0 if shape is None else len(shape)
        return Operation(name, reads, [*operator.outputs], along, rank, permutation=permutation)

    inputs = {indices[name]: axis for name, axis in row_axes.items()}
    return first_mixing(inputs, map(describe, graph.operators or ()))
