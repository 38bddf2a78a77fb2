"""Kept only because a pickled Model of format 1 names `Recipe` here."""

from ._calls.load_spec import LoadSpec as Recipe  # noqa: F401
