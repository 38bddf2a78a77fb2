"""Keeps a child that the object has forked from going on as a second worker."""

import os
import sys
import traceback

_is_child = False


def _note_fork() -> None:
    global _is_child
    _is_child = True


def watch() -> None:
    os.register_at_fork(after_in_child=_note_fork)


def end_if_child(error: BaseException | None = None) -> None:
    """Called as the object's code returns or raises. The child ends as a program would."""
    if not _is_child:
        return
    code: object = 0
    if isinstance(error, SystemExit):
        code = error.code or 0
    elif error:
        code = "".join(traceback.format_exception(error))
    try:
        if not isinstance(code, int):
            print(code, file=sys.stderr)
        sys.stdout.flush()
    finally:
        os._exit(code & 0xFF if isinstance(code, int) else 1)
