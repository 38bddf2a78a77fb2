"""A name that pickles of format 1 use."""

from ._calls import ray_transfer

Origin = ray_transfer.Origin
