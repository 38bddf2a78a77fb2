"""Where a driver's logs lie: in a folder beside its socket, which outlives the driver."""

import hashlib
import os
from urllib.parse import quote, unquote

EARLIER = ".1"
"""Added to the name of a log that is full, as a new one takes its place."""
_MODEL, _LOG = "model-", ".log"
_LONGEST_NAME = 220


def folder_of(socket_path: str) -> str:
    return f"{socket_path}.logs"


def drivers_log(socket_path: str) -> str:
    """It has the lines of all models too."""
    return f"{folder_of(socket_path)}/driver{_LOG}"


def models_log(socket_path: str, name: str) -> str:
    quoted = quote(name, safe=":", errors="backslashreplace")
    if len(quoted) > _LONGEST_NAME:
        quoted = f"{quoted[:_LONGEST_NAME]}...{hashlib.sha256(quoted.encode()).hexdigest()[:8]}"
    return f"{folder_of(socket_path)}/{_MODEL}{quoted}{_LOG}"


def models_logs(socket_path: str) -> dict[str, str]:
    """By name. A very long one is cut short."""
    folder = folder_of(socket_path)
    return {
        unquote(file[len(_MODEL) : -len(_LOG)]): f"{folder}/{file}"
        for file in os.listdir(folder)
        if file.startswith(_MODEL) and file.endswith(_LOG)
    }
