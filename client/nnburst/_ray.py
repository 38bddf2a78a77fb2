"""Kept only because a pickled Model of format 1 names `Origin` here."""

from ._calls.ray_transfer import Origin  # noqa: F401
