"""What to say if the optional C extensions were not built."""

import functools
import warnings
from importlib.util import find_spec

MISSING = (
    "nnburst was installed without its C extension, so small calls are several times slower. "
    "Install its wheel, or install a C compiler and Python's headers (on Debian: apt install gcc "
    "python3-dev) and then run pip install again with --force-reinstall --no-cache-dir."
)


def are_built(*modules: str) -> bool:
    return all(map(find_spec, ("nnburst_shared.channel._polling", *modules)))


@functools.cache
def warn_once_if_missing(module: str) -> None:
    """For a public function of the client. The warning names that function's caller."""
    if not are_built(module):
        warnings.warn(MISSING, RuntimeWarning, stacklevel=3)
