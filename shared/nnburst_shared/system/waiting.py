"""Waits during which other green threads run, if gevent or eventlet has patched the process.

A process can be patched at any time, so each wait looks again.
"""

import select
import socket
import threading
import time
from importlib import import_module

from .clock import seconds_left

_EVENT_CHECK_SECONDS = 0.005
_LONGEST_POLL_SECONDS = 1e6


def green_library() -> str | None:
    library = socket.socket.__module__.partition(".")[0]
    return library if library in ("gevent", "eventlet") else None


def wait_for_descriptor(descriptor: int, seconds: float, writable: bool = False) -> bool:
    """Returns whether the descriptor became readable, or writable, in time."""
    while seconds > _LONGEST_POLL_SECONDS:  # poll() takes only 32 bits of milliseconds.
        if wait_for_descriptor(descriptor, _LONGEST_POLL_SECONDS, writable):
            return True
        seconds -= _LONGEST_POLL_SECONDS
    if not (library := green_library()):
        poll = select.poll()
        poll.register(descriptor, select.POLLOUT if writable else select.POLLIN)
        return bool(poll.poll(1000 * seconds))
    try:
        if library == "gevent":
            green = import_module("gevent.socket")
            (green.wait_write if writable else green.wait_read)(descriptor, seconds, _Expired())
        else:
            trampoline = import_module("eventlet.hubs").trampoline
            trampoline(descriptor, not writable, writable, seconds, _Expired)
    except _Expired:
        return False
    return True


def wait_for_event(event: threading.Event, deadline: int | None) -> bool:
    if not green_library():
        return event.wait(seconds_left(deadline))
    # `threading` may be unpatched, and the event would then block the greenlet that is to set it.
    while not event.is_set() and (seconds := seconds_left(deadline, _EVENT_CHECK_SECONDS)):
        sleep(seconds)
    return event.is_set()


def sleep(seconds: float) -> None:
    (import_module(library) if (library := green_library()) else time).sleep(seconds)


class _Expired(Exception):
    """Not TimeoutError, which a caller's own green timeout may raise through a wait."""
