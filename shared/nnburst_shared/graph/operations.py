"""The signature of every operation, in the notation of signatures.py."""

from .signatures import (
    ANY_TENSOR,
    B8,
    F32,
    FLOATS,
    I32,
    PER_CHANNEL,
    QUANT8,
    S8,
    U8,
    U16,
    Y8,
    Signature,
    Types,
)
from .types import OperationType

F, Q = FLOATS, QUANT8
FI, FQ, FQI = (*F, I32), (*F, *Q), (*F, *Q, I32)

_PADS = "pad_left=0 pad_right=0 pad_top=0 pad_bottom=0"
_STRIDES = "stride_w=1 stride_h=1"
_NCHW = "nchw:flag=False"
_DILATION = f"| {_NCHW} | dilation_w=1 dilation_h=1"
_FILTERED = "x:data/4 filter:filter/4 bias:bias/1"
_CLIPS = "cell_clip:real=0.0 projection_clip:real=0.0"
_REGIONS = "x:data/4 boxes:box/2 batch_index:ints/1 out_h out_w stride_h:real=1.0 stride_w:real=1.0"
_SAME = "y:same"
_GATES = "input", "forget", "cell", "output"


def _window(types: Types, before: str, after: str, outputs: str = "y:data") -> Signature:
    """With explicit padding, or with a scheme."""
    forms = (f"{before} {padding} {_STRIDES} {after}" for padding in (_PADS, "scheme"))
    return Signature(types, *forms, outputs=outputs)


def _pool(types: Types) -> Signature:
    return _window(types, "x:data/4", f"filter_w filter_h act=0 | {_NCHW}", _SAME)


def _resize(layout: str) -> Signature:
    flags = f"{layout} | align_corners:flag=False | half_pixel:flag=False"
    forms = (f"x:data/4 width:{kind} height:{kind} {flags}" for kind in ("int", "real"))
    return Signature(FQ, *forms, outputs=_SAME)


def _gates(stem: str, kind: str, optional: tuple[str, ...] = ("input",)) -> str:
    return " ".join(f"{stem}_{gate}:{kind}{'?' * (gate in optional)}" for gate in _GATES)


def _cell(side: str = "", matrix: str = "data", peephole: str = "data", bias: str = "data") -> str:
    peepholes = (f"{side}peephole_{gate}:{peephole}/1?" for gate in ("input", "forget", "output"))
    return (
        f"{_gates(side + 'weights', matrix + '/2')} {_gates(side + 'recurrent', matrix + '/2')} "
        f"{' '.join(peepholes)} {_gates(side + 'bias', bias + '/1')} "
        f"{side}projection:{matrix}/2? {side}projection_bias:{bias}/1?"
    )


def _norms(side: str = "", kind: str = "data") -> str:
    return _gates(f"{side}norm", f"{kind}/1", _GATES)


def _rnn_cell(side: str = "") -> str:
    return f"{side}weights:data/2 {side}recurrent:data/2 {side}bias:data/1 {side}h:data/2"


def _each(names: str, signature: Signature) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), signature)


def _unbounded(types: Types, form: str, outputs: str = "y:data", level: int = 5) -> Signature:
    return Signature(types, form, outputs=outputs, max_rank=None, level=level)


_ELEMENTWISE = {
    **_each("ADD SUB MUL", Signature(FQI, "a:data b:data act=0")),
    "DIV": Signature(FI, "a:data b:data act=0"),
    **_each("MAXIMUM MINIMUM", _unbounded(FQI, "a:data b:data")),
    "POW": _unbounded(F, "a:data b:data"),
    "PRELU": _unbounded(FQ, "x:data alpha:data"),
    **_each(
        "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL",
        _unbounded((*FQI, B8), "a:data b:data", "y:bools"),
    ),
    **_each("LOGICAL_AND LOGICAL_OR", _unbounded((B8,), "a:data b:data")),
    "LOGICAL_NOT": _unbounded((B8,), "x:data"),
    "SELECT": _unbounded(FQI, "mask:bools a:data b:data"),
    **_each("ABS NEG", _unbounded(FI, "x:data")),
    **_each("EXP LOG SIN SQRT", _unbounded(F, "x:data")),
    "RSQRT": Signature(FQ, "x:data", max_rank=None, level_of_type=dict.fromkeys(Q, 7)),
    "FLOOR": Signature(F, "x:data"),
    **_each("RELU RELU1 RELU6", Signature(FQ, "x:data", outputs=_SAME)),
    "LOGISTIC": Signature(FQ, "x:data", outputs="y:unit"),
    "TANH": Signature(FQ, "x:data", outputs="y:signed_unit"),
    "ELU": _unbounded(F, "x:data alpha:real=1.0"),
    "HARD_SWISH": _unbounded(FQ, "x:data"),
    "DEQUANTIZE": Signature((*Q, Y8, PER_CHANNEL), "x:data", outputs="y:float"),
    "QUANTIZE": _unbounded(F, "x:data", "y:quant"),
    "CAST": _unbounded(tuple(t for t in ANY_TENSOR if t != PER_CHANNEL), "x:data", "y:cast"),
}
_WINDOWS_AND_MATRICES = {
    "CONV_2D": _window(FQ, _FILTERED, f"act=0 {_DILATION}"),
    "DEPTHWISE_CONV_2D": _window(FQ, _FILTERED, f"multiplier=1 act=0 {_DILATION}"),
    "GROUPED_CONV_2D": _window(FQ, _FILTERED, f"groups act=0 {_NCHW}"),
    "TRANSPOSE_CONV_2D": Signature(
        FQ,
        f"{_FILTERED} {_PADS} {_STRIDES} act=0 {_NCHW}",
        f"{_FILTERED} output_shape:list/1 scheme {_STRIDES} act=0 {_NCHW}",
    ),
    **_each("AVERAGE_POOL_2D MAX_POOL_2D", _pool(FQ)),
    "L2_POOL_2D": _pool(F),
    "FULLY_CONNECTED": Signature(FQ, "x:data weights:data/2 bias:bias/1 act=0"),
    "BATCH_MATMUL": Signature(
        (*FI, S8), "a:data b:data | transpose_a:flag=False | transpose_b:flag=False", level=6
    ),
    "RESIZE_BILINEAR": _resize(f"| {_NCHW}"),
    "RESIZE_NEAREST_NEIGHBOR": _resize(_NCHW),
}
_REDUCE = "x:data axes:list/1 keep_dims:flag=False"
_REDUCTIONS = {
    "SOFTMAX": Signature(FQ, "x:data beta:real=1.0 | axis=-1", outputs="y:unit"),
    "LOG_SOFTMAX": _unbounded(F, "x:data beta:real=1.0 axis=-1"),
    "L2_NORMALIZATION": Signature(FQ, "x:data | axis=-1", outputs="y:signed_unit"),
    "LOCAL_RESPONSE_NORMALIZATION": Signature(
        F, "x:data radius bias:real alpha:real beta:real | axis=-1"
    ),
    "INSTANCE_NORMALIZATION": Signature(F, f"x:data/4 gamma:real beta:real epsilon:real {_NCHW}"),
    "MEAN": Signature(FQ, "x:data axes:list keep_dims=0", outputs=_SAME),
    **_each("REDUCE_SUM REDUCE_PROD", Signature(F, _REDUCE)),
    **_each("REDUCE_MAX REDUCE_MIN", Signature(FQ, _REDUCE, outputs=_SAME)),
    **_each("REDUCE_ALL REDUCE_ANY", Signature((B8,), _REDUCE)),
    **_each("ARGMAX ARGMIN", _unbounded(FQI, "x:data axis", "y:ints")),
    "TOPK_V2": _unbounded(FQI, "x:data k", "values:same indices:ints"),
}
_MOVEMENT = {
    "RESHAPE": Signature(FQI, "x:data shape:list", outputs=_SAME, level_of_type={I32: 6}),
    "SQUEEZE": Signature(FQ, "x:data axes:list?", outputs=_SAME),
    "EXPAND_DIMS": _unbounded(FQI, "x:data axis", _SAME),
    "TRANSPOSE": Signature(FQ, "x:data permutation:list/1?", outputs=_SAME),
    "CONCATENATION": Signature(FQ, "tensors:data* axis"),
    "PACK": _unbounded(FQI, "axis tensors:data*", _SAME, level=6),
    "SPLIT": _unbounded(FQI, "x:data axis count", "parts:same*"),
    "SLICE": _unbounded(FQI, "x:data begin:list/1 size:list/1", _SAME),
    "STRIDED_SLICE": Signature(
        FQ,
        "x:data begin:list/1 end:list/1 strides:list/1 begin_mask=0 end_mask=0 shrink_mask=0",
        outputs=_SAME,
    ),
    "GATHER": _unbounded(FQI, "x:data axis indices:ints", _SAME),
    "TILE": _unbounded(FQI, "x:data multiples:list/1", _SAME),
    "REVERSE": Signature(FQI, "x:data axis:list/1", outputs=_SAME, max_rank=8, level=7),
    "PAD": Signature(FQ, "x:data paddings:list/2", outputs=_SAME),
    "PAD_V2": Signature(FQ, "x:data paddings:list/2 value:element", outputs=_SAME),
    "MIRROR_PAD": _unbounded(FQI, "x:data paddings:list/2 mode", _SAME, level=7),
    **_each(
        "DEPTH_TO_SPACE SPACE_TO_DEPTH", Signature(FQ, f"x:data/4 block | {_NCHW}", outputs=_SAME)
    ),
    "SPACE_TO_BATCH_ND": Signature(
        FQ, f"x:data/4 block:list/1 paddings:list/2 | {_NCHW}", outputs=_SAME
    ),
    "BATCH_TO_SPACE_ND": Signature(FQ, f"x:data/4 block:list/1 | {_NCHW}", outputs=_SAME),
    "CHANNEL_SHUFFLE": Signature(FQ, "x:data groups axis", outputs=_SAME),
    "FILL": _unbounded(FI, "shape:list/1 value:element"),
    "RANK": _unbounded(ANY_TENSOR, "x:data", "y:int"),
}
_LOOKUP = {
    "EMBEDDING_LOOKUP": _unbounded(FQI, "indices:ints/1 values:data", _SAME),
    "HASHTABLE_LOOKUP": _unbounded(
        (F32, I32, U8), "queries:ints/1 keys:ints/1 values:data", "rows:same hits:u8"
    ),
    "RANDOM_MULTINOMIAL": Signature(F, "logits:data/2 samples seeds:list/1", outputs="y:ints"),
    "LSH_PROJECTION": _unbounded(F, "salts:data/2 x:tensor weights:data/1? kind", "y:ints"),
}
_LSTM = f"{_cell()} h:data/2 c:data/2 activation=4 {_CLIPS}"
_RECURRENT = {
    "RNN": Signature(F, f"x:data/2 {_rnn_cell()} activation", outputs="state:data y:data"),
    "UNIDIRECTIONAL_SEQUENCE_RNN": Signature(
        F, f"x:data/3 {_rnn_cell()} activation time_major=0", outputs="y:data | h:data"
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": Signature(
        F,
        f"x:data/3 {_rnn_cell('forward_')} {_rnn_cell('backward_')} aux:data/3? "
        "forward_aux:data/2? backward_aux:data/2? activation time_major:flag=False "
        "merge:flag=False",
        outputs="results:data*",
    ),
    "SVDF": Signature(
        F,
        "x:data/2 feature_weights:data/2 time_weights:data/2 bias:data/1? state:data/2 rank "
        "activation=0",
        outputs="state:data y:data",
    ),
    "LSTM": Signature(
        F, f"x:data/2 {_LSTM} | {_norms()}", outputs="scratch:data h:data c:data y:data"
    ),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Signature(
        F,
        f"x:data/3 {_LSTM} time_major:flag=False | {_norms()}",
        outputs="y:data | h:data c:data",
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Signature(
        F,
        f"x:data/3 {_cell('forward_')} {_cell('backward_')} forward_h:data/2 forward_c:data/2 "
        f"backward_h:data/2 backward_c:data/2 aux:data/3? "
        f"{_gates('forward_aux', 'data/2', _GATES)} "
        f"{_gates('backward_aux', 'data/2', _GATES)} activation=4 {_CLIPS} merge:flag=False "
        f"time_major:flag=False {_norms('forward_')} {_norms('backward_')}",
        outputs="results:data*",
    ),
    "QUANTIZED_16BIT_LSTM": Signature(
        (U8,),
        f"x:data/2 {_gates('weights', 'data/2', ())} {_gates('recurrent', 'data/2', ())} "
        f"{_gates('bias', 'ints/1', ())} c:y16/2 h:data/2",
        outputs="c:y16 h:data",
    ),
    "QUANTIZED_LSTM": Signature(
        (S8,),
        f"x:data/2 {_cell('', 'y8', 'y16', 'ints')} h:data/2 c:y16/2 {_norms('', 'y16')} {_CLIPS} "
        f"{_gates('scale', 'real', ())} hidden_zero_point hidden_scale:real",
        outputs="h:data c:y16 y:data",
    ),
}
_DETECTION = {
    "AXIS_ALIGNED_BBOX_TRANSFORM": Signature(
        (*F, U16), "boxes:data/2 deltas:delta/2 batch_index:ints/1 image_sizes:data/2"
    ),
    "BOX_WITH_NMS_LIMIT": Signature(
        FQ,
        "scores:data/2 boxes:box/2 batch_index:ints/1 score_threshold:real max_per_image kernel "
        "iou_threshold:real sigma:real drop_threshold:real",
        outputs="scores:data boxes:box classes:ints batch_index:ints",
    ),
    "GENERATE_PROPOSALS": Signature(
        FQ,
        "scores:data/4 deltas:data/4 anchors:anchor/2 image_sizes:box/2 stride_h:real "
        f"stride_w:real pre_nms_count post_nms_count iou_threshold:real min_size:real {_NCHW}",
        outputs="scores:data boxes:box batch_index:ints",
    ),
    "DETECTION_POSTPROCESSING": Signature(
        F,
        "scores:data/3 deltas:data/3 anchors:data/2 scale_y:real scale_x:real scale_h:real "
        "scale_w:real regular_nms:flag max_detections max_classes_per_detection max_per_class "
        "score_threshold:real iou_threshold:real background_in_labels:flag",
        outputs="scores:data boxes:data classes:ints counts:ints",
    ),
    "ROI_ALIGN": Signature(FQ, f"{_REGIONS} samples_h=0 samples_w=0 {_NCHW}"),
    "ROI_POOLING": Signature(FQ, f"{_REGIONS} {_NCHW}"),
    "HEATMAP_MAX_KEYPOINT": Signature(
        FQ, f"heatmaps:data/4 boxes:box/2 {_NCHW}", outputs="scores:data points:box"
    ),
}
_CONTROL_FLOW = {
    "IF": _unbounded(
        (), "condition:bools/1 then:subgraph otherwise:subgraph values:any*", "results:any*"
    ),
    "WHILE": _unbounded((), "condition:subgraph body:subgraph values:any*", "results:any*"),
}

SIGNATURES: dict[int, Signature] = {
    OperationType[name]: signature
    for family in (
        _ELEMENTWISE,
        _WINDOWS_AND_MATRICES,
        _REDUCTIONS,
        _MOVEMENT,
        _LOOKUP,
        _RECURRENT,
        _DETECTION,
        _CONTROL_FLOW,
    )
    for name, signature in family.items()
}
