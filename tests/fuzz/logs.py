"""Any name gets a log file of its own, and whatever a worker prints becomes whole lines there."""

import os
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

from nnburst_server.daemon.supervision.worker_output import WorkerOutput
from nnburst_shared.system import log_files
from nnburst_shared.system.terminal import printable

_folder = tempfile.TemporaryDirectory()
_SOCKET = f"{_folder.name}/driver.sock"
os.mkdir(_LOGS := log_files.folder_of(_SOCKET))
_HEAD = re.compile(rb"[\d-]{10} [\d:,]{12} [A-Z]+ \[\d+\] ")


def seeds():
    names = b"a:b", b"../../x", "größe %2F".encode() * 30, b"\xff", b"a.log.1"
    printed = b"10%\r20%\r\n\x1b[31mred\x1b[0m\n\n", b"2026-01-01 00:00:00,000 INFO [1] a\nb"
    return [*names, *printed, b"x" * 9000 + b"\r"]


def run(data):
    check_name(os.fsdecode(data)[:255])
    check_output(data)


def check_name(name):
    path = log_files.models_log(_SOCKET, name)
    assert os.path.dirname(path) == _LOGS
    assert len(os.fsencode(os.path.basename(path) + log_files.EARLIER)) <= 255
    assert path not in (log_files.drivers_log(_SOCKET), log_files.models_log(_SOCKET, f"{name}."))
    Path(path).touch()
    [(listed, found)] = log_files.models_logs(_SOCKET).items()
    os.unlink(path)
    assert found == path
    assert listed == name.encode(errors="backslashreplace").decode() or "..." in listed


def check_output(data):
    written = []
    logs = SimpleNamespace(echo=None, write=lambda text, _: written.append(text))
    output, (reading, writing) = WorkerOutput(logs), os.pipe2(os.O_NONBLOCK)
    output._pipe = reading  # `start` would read it on a thread.
    step = 1 + len(data) // 3
    for start in range(0, len(data), step):
        os.write(writing, data[start : start + step])
        output._read(ends_line=False)
        assert printable(output.latest_line).isprintable()
    os.close(writing)
    output.flush()
    os.close(reading)
    *lines, rest = b"".join(written).split(b"\n")
    assert not rest and all(_HEAD.match(line) and b"\r" not in line for line in lines)
    if b"\r" not in data and not _HEAD.search(data):
        assert b"".join(_HEAD.sub(b"", line, 1) for line in lines) == data.replace(b"\n", b"")
