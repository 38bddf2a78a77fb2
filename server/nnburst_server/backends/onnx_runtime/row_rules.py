"""What is known of ONNX's operators: along which axes each combines elements. No I/O."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..rows import EVERY_AXIS

# Each takes one scale from the least and the largest element of a whole tensor.
DYNAMIC_QUANTISERS = "DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"
SIZED_BY_DATA = "Compress", "NonMaxSuppression", "NonZero", "RemovePadding", "Unique"
FIRST_SIZING_INPUT = {
    **dict.fromkeys((*SIZED_BY_DATA, "ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Split"), 1),
    **dict.fromkeys(("SequenceAt", "SplitToSequence", "Tile", "TopK"), 1),
}
"""From this input on, their values decide the result's extents."""
RESHAPES = "Flatten", "Reshape"

_ELEMENTWISE = {
    *("Abs", "Add", "And", "Bernoulli", "Cast", "Ceil", "Celu", "Clip", "Cos", "Div", "Dropout"),
    *("Elu", "Equal", "Erf", "Exp", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid"),
    *("HardSwish", "Identity", "IsInf", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max"),
    *("Mean", "Min", "Mish", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "RandomNormalLike"),
    *("RandomUniformLike", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin"),
    *("Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Tan", "Tanh", "Where", "Xor"),
}
_ALONG_NO_AXIS = {*RESHAPES, "CastLike", "ConstantOfShape", "Expand", "Transpose", "Unsqueeze"}
_BATCH_FIRST = {
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace"),
    *("GlobalAveragePool", "GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "LRN"),
    *("MaxPool", "Multinomial", "QLinearConv", "SpaceToDepth"),
}
_DEFAULT_AXIS = {
    **dict.fromkeys(("Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK"), -1),
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "GatherElements", "Split"), 0),
}
_TRAILING_AXES = "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"
_TO_THE_END = 10**9
"""The least number with which exporters say so."""

Axes = Collection[int]


def axes_of_inputs(
    name: str,
    attributes: Mapping[str, Any],
    numbers: Sequence[list[int] | None],
    rank: int,
    opset: int,
    results: int,
) -> Sequence[Axes] | None:
    """For each of its first inputs, the axes along which it combines or reorders elements.

    It treats every position along the other axes alike and apart, provided that its further inputs
    have no rows. None if that is not known. `numbers` has those in each input that is a small
    constant, and is empty for one that is left out. `rank` is the first input's, or 0.
    """
    if name in _ELEMENTWISE:
        return [()] * len(numbers)
    if name in DYNAMIC_QUANTISERS or name == "Unique":
        return [EVERY_AXIS]
    if name in _BATCH_FIRST and results > 1:  # It trains, or numbers the elements of all rows.
        return [EVERY_AXIS] if name == "BatchNormalization" else None
    match name:
        case "Concat":
            return [[attributes.get("axis", 0)]] * len(numbers)
        case "Gather":
            return [attributes.get("axis", 0)], ()
        case "Gemm":
            return [0 if attributes.get("transA") else 1], [attributes.get("transB", 0)], ()
        case "MatMul":
            return [-1], [-2, -1]
        case "GRU" | "LSTM" | "RNN":
            time = attributes.get("layout", 0)
            return [time, 2], *[EVERY_AXIS] * 3, (), [time, 2], [time, 2]
    first = _axes_of_first(name, attributes, [*numbers, [], [], [], []], rank, opset)
    return None if first is None else [first]


def _axes_of_first(
    name: str,
    attributes: Mapping[str, Any],
    numbers: Sequence[list[int] | None],
    rank: int,
    opset: int,
) -> Axes | None:
    if name in _ALONG_NO_AXIS:
        return ()
    if name in _BATCH_FIRST:
        return range(1, max(rank, 2))
    if name.startswith("Reduce"):
        axes = attributes.get("axes") or numbers[1]
        return EVERY_AXIS if axes == [] and not attributes.get("noop_with_empty_axes") else axes
    if name in _TRAILING_AXES or (name.endswith("max") and opset < 13):
        first = attributes.get("axis", -1 if name in _TRAILING_AXES else 1)
        return range(first, 0 if first < 0 else max(rank, first + 1))
    if name in _DEFAULT_AXIS:
        return [attributes.get("axis", _DEFAULT_AXIS[name])]
    match name:
        case "CumSum" | "CumProd":
            return numbers[1]
        case "DequantizeLinear" | "QuantizeLinear" if not attributes.get("block_size"):
            return ()
        case "MeanVarianceNormalization":
            return list(attributes.get("axes", [0, 2, 3]))
        case "ReverseSequence":
            return [attributes.get("time_axis", 0)]
        case "Squeeze":  # Without axes, it would drop the axis of a lone row.
            return () if attributes.get("axes") or numbers[1] else None
        case "Trilu":
            return [-2, -1]
        case "Slice" if None not in numbers[1:] and (starts := numbers[1]) and (ends := numbers[2]):
            axes, steps = numbers[3] or range(len(starts)), numbers[4] or [1] * len(starts)
            cuts = zip(axes, starts, ends, steps, strict=False)
            return [
                axis for axis, start, end, step in cuts if start or end < _TO_THE_END or step != 1
            ]
    return None
