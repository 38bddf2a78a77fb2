"""Kept only because a pickled Model of format 1 names these two here."""

from .contract.types import Interface, TensorSpec  # noqa: F401
