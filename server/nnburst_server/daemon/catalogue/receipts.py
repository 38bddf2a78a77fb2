"""Settles the race between a name's switch and its client's deadline. hal.proto has the rules."""

import fcntl
import os
from contextlib import ExitStack, suppress

from nnburst_shared.contract.errors import InvalidArgumentError, os_errors
from nnburst_shared.contract.types import Pool
from nnburst_shared.contract.validation import check_pool
from nnburst_shared.system.ownership import SHM_DIRECTORY


def sign(receipt: str, held: ExitStack, version: int) -> bool:
    """Returns False if the client has given up. Otherwise it waits until `held` is closed."""
    if not receipt:
        return True
    check_pool(Pool(receipt, 1))
    path = f"{SHM_DIRECTORY}/{receipt.lstrip('/')}"
    with (
        os_errors(f"cannot write the receipt {receipt!r}", InvalidArgumentError),
        suppress(FileNotFoundError, BlockingIOError),
    ):
        held.callback(os.close, descriptor := os.open(path, os.O_RDWR | os.O_NOFOLLOW))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if (found := os.fstat(descriptor)).st_size:
            raise InvalidArgumentError(f"the receipt {receipt!r} is not empty")
        if found.st_nlink:
            os.ftruncate(descriptor, version)  # A size needs no room in a full /dev/shm.
            held.push(lambda failure, *_: os.ftruncate(descriptor, 0) if failure else None)
            return True
    return False
