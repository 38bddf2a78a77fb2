"""RANDOM_MULTINOMIAL. ONNX's Multinomial cannot take its seed from a tensor."""

import numpy as np

from nnburst_shared.contract import limits
from nnburst_shared.contract.types import Array


def multinomial(logits: Array, samples: int, seeds: list[int]) -> list[Array]:
    if len(seeds) != 2 or not 0 <= samples * len(logits) <= limits.GRAPH_TENSOR_ELEMENTS:
        raise ValueError(f"it cannot draw {samples} samples with the seeds {seeds}")
    finite = np.where(np.isfinite(logits), logits.astype(np.float64), -np.inf)
    if np.isinf(peaks := finite.max(1, keepdims=True)).any():
        raise ValueError("a row has no finite logit")
    totals = np.exp(finite - peaks).cumsum(1)
    generator = np.random.Philox([seed % 2**32 for seed in seeds] if any(seeds) else None)
    draws = np.random.Generator(generator).random((len(logits), samples)) * totals[:, -1:]
    picks = [row.searchsorted(drawn, "right") for row, drawn in zip(totals, draws, strict=True)]
    return [np.reshape(picks, draws.shape)]
