"""Looking rows up."""

from collections.abc import Callable

import numpy as np

from ..net import Tensor
from ..quantisation import codes_of
from .movement import gather


def _hashtable(queries: Tensor, keys: Tensor, values: Tensor) -> list[Tensor]:
    count, net = values.shape[0], values.net
    keys.expect("keys", count)
    # A binary search, unrolled: each step leaves `found` at the last key that is not too large.
    found = net.constant(np.zeros(queries.shape, np.int32))
    for bit in reversed(range((count - 1).bit_length())):
        probe = (found + (1 << bit)).apply("Min", count - 1)
        found = (queries < keys.gather(probe, 0)).where(found, probe)
    hits = keys.gather(found, 0).apply("Equal", queries, dtype=bool)
    mask = hits.reshape(*hits.shape, *[1] * (values.rank - 1))
    rows = mask.where(values.gather(found, 0), 0).meaning(values.codes)
    return [rows, hits.cast(np.uint8).meaning(codes_of(net.results[1]))]


TABLE: dict[str, Callable[..., Tensor | list[Tensor]]] = {
    "EMBEDDING_LOOKUP": lambda indices, values: gather(values, 0, indices),
    "HASHTABLE_LOOKUP": _hashtable,
}
