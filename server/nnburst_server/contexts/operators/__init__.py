"""The HAL's operations that ONNX cannot express, in NumPy.

An operator takes its inputs by the names of its signature, with images in NHWC, and returns its
results. It raises ValueError for what does not fit.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nnburst_shared.contract.types import Array

from . import detection, hashing, quantised_lstm, regions, sampling


class NumpyOperator(NamedTuple):
    compute: Callable[..., Sequence[Array]]
    takes_codes: bool = False
    """Whether its tensors are Stored, and its results codes. Otherwise both are real values."""


OPERATORS = {
    "BOX_WITH_NMS_LIMIT": NumpyOperator(detection.box_with_nms_limit),
    "DETECTION_POSTPROCESSING": NumpyOperator(detection.postprocess),
    "GENERATE_PROPOSALS": NumpyOperator(detection.generate_proposals),
    "HEATMAP_MAX_KEYPOINT": NumpyOperator(regions.heatmap_max_keypoint),
    "ROI_ALIGN": NumpyOperator(regions.roi_align),
    "ROI_POOLING": NumpyOperator(regions.roi_pooling),
    "RANDOM_MULTINOMIAL": NumpyOperator(sampling.multinomial),
    "LSH_PROJECTION": NumpyOperator(hashing.lsh_projection, takes_codes=True),
    "QUANTIZED_LSTM": NumpyOperator(quantised_lstm.step, takes_codes=True),
}
