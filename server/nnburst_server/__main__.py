import fcntl
import os
import resource
import sys
import termios
from contextlib import suppress

from .daemon import user_limits

lowered_limits = {}
# Before the slow imports, since the starting client waits for this parent.
if "--on-demand" in sys.argv:
    lowered_limits = user_limits.adopt()
    if os.fork():
        os._exit(0)
    # It leaves the terminal but not the session. A new session would also be a new scheduling
    # group, in which hand-offs cost twice as much.
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)

_, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))

from .worker.process import template  # noqa: E402

forked = template.fork()

from .daemon.main import main  # noqa: E402

sys.exit(main(lowered_limits, forked))
