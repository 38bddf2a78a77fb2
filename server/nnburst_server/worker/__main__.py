"""Started by the daemon, with the arguments of `startup.run`, or as: template SOCKET DAEMON_PID."""

import os
import socket
import sys

from ..system.processes import WANTED_ENVIRONMENT
from .process import startup, template

if sys.argv[1] == "template":
    template.run(socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
elif wanted := os.environ.pop(WANTED_ENVIRONMENT, ""):
    from .process.environments.entering import enter

    enter(wanted, sys.argv[1:])
else:
    startup.run(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
