import os
import sys

# Before the slow imports, since the starting client waits for this parent.
if "--on-demand" in sys.argv and os.fork():
    os._exit(0)

from .daemon.main import main

sys.exit(main())
