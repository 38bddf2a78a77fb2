"""Started by the daemon, with the arguments of `startup.run`, or as: template SOCKET DAEMON_PID."""

import socket
import sys

from .process import startup, template

if sys.argv[1] == "template":
    template.run(socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
else:
    startup.run(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
