"""Facts about a .tflite file that the interpreter does not tell."""

from typing import NamedTuple


class Facts(NamedTuple):
    has_state: bool
    operators: int
    has_fixed_shapes: bool
    """Whether the shapes of its inputs settle all others, whatever the values."""


def inspect(content: bytes) -> Facts:
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(content)
    operator, kind = schema.BuiltinOperator, schema.TensorType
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
