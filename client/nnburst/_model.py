"""Kept only because a pickled Model of format 1 names `_unpickle` here."""

from nnburst_shared.contract.types import Interface

from ._api.model import Model
from ._calls.load_spec import LoadSpec
from ._calls.resilient_model import ResilientPreparedModel


def _unpickle(spec: LoadSpec, interface: Interface) -> Model:
    return Model(ResilientPreparedModel(spec.for_this_node()), interface)
