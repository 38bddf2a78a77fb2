import os
import signal

import pytest
from hypothesis import settings

# As NumPy is imported, its threads would spin for a tenth of a second, in each of many processes.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# A shell's background job ignores Ctrl-C, and so would the children that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def own_variables():
    """A library may set some as it is imported, which would change later tests' processes.

    onnxruntime-extensions, for one, would give them protobuf's pure Python form.
    """
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())
