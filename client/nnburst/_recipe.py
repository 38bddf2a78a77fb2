"""A name that pickles of format 1 use."""

from ._calls.load_spec import LoadSpec

Recipe = LoadSpec
