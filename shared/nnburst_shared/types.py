"""The names that pickles of format 1, and backends written for release 0.1, import from here."""

from .contract.types import *  # noqa: F403
