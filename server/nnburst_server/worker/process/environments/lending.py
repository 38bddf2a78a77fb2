"""A folder of links to this nnburst, for a Python in which it is not installed.

The folder that nnburst lies in would not do, since it also has all of the caller's other packages.
"""

import hashlib
import os
import sys
from contextlib import suppress

from nnburst_shared.contract.errors import GeneralFailureError, os_errors
from nnburst_shared.objects.environments import LENT_CLOUDPICKLE, OWN_PACKAGES
from nnburst_shared.system.address import runtime_directory


def lend_own_packages() -> str:
    """Returns the folder. All workers of one installation share it."""
    targets = {name: _folder_of(name) for name in OWN_PACKAGES}
    targets[LENT_CLOUDPICKLE] = _folder_of(LENT_CLOUDPICKLE) or _folder_of("cloudpickle")
    key = hashlib.sha256(ascii(targets).encode()).hexdigest()[:16]
    # The last name is what makes these count as installed, and not as the user's own code.
    folder = f"{runtime_directory()}/lent-{key}/site-packages"
    with os_errors(f"cannot put links to nnburst in {folder!r}", GeneralFailureError):
        os.makedirs(folder, exist_ok=True)
        for name, target in targets.items():
            with suppress(FileExistsError):
                os.symlink(target, f"{folder}/{name}")
    return folder


def _folder_of(package: str) -> str:
    """Each finder is asked, since a mere folder of that name would hide an editable package."""
    specs = (f.find_spec(package, None) for f in sys.meta_path if hasattr(f, "find_spec"))
    origin = next((spec.origin for spec in specs if spec and spec.origin), "")
    return origin and os.path.realpath(os.path.dirname(origin))
