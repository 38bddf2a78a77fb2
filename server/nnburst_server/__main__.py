import os
import sys

from .daemon import user_limits

lowered_limits = {}
# Before the slow imports, since the starting client waits for this parent.
if "--on-demand" in sys.argv:
    lowered_limits = user_limits.adopt()
    if os.fork():
        os._exit(0)

from .daemon.main import main  # noqa: E402

sys.exit(main(lowered_limits))
