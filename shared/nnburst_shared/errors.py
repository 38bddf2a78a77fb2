"""The names that backends written for release 0.1 import from here."""

from .contract.errors import *  # noqa: F403
