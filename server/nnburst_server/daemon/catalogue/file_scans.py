"""Reads a file for its digest: in pieces, once for all who ask, and again only if it has changed.

A file's times alone do not show every change. A write through a mapping changes them only if the
page was clean. So a file is flushed to disk before it is read, which makes all its pages clean.
That works on the file systems below. On others, such as tmpfs, a file is read for every load.
"""

import ctypes
import fcntl
import hashlib
import os
import struct
import threading
import time
from typing import BinaryIO, NamedTuple

from ... import onnx_outline
from .keyed_locks import KeyedLocks

# By statfs's f_type: ext4, XFS, Btrfs, F2FS and NFS.
_RECORDS_MAPPED_WRITES = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x6969}
_OVERLAY = 0x794C7630
_IMMUTABLE = {0x73717368, 0xE0F5E1E2}  # SquashFS and EROFS
_FS_IOC_FIEMAP = 0xC020660B
# A struct fiemap that asks, with FIEMAP_FLAG_SYNC, for the number of extents in the first byte.
_FLUSH_AND_COUNT = struct.pack("=QQIIII", 0, 1, 1, 0, 0, 0)
# File times are coarse, so a second write this soon after the first may leave them as they were.
_TIME_STEP_NS = 50_000_000
_WORTH_FLUSHING_BYTES = 256 << 10
_WORTH_WAITING_BYTES = 32 << 20
_PIECE_BYTES = 256 << 10
_MOST_SCANS = 4096
_libc = ctypes.CDLL(None)


class FileScan(NamedTuple):
    digest: bytes
    external_files: tuple[str, ...]
    """For a model, the files that hold its weights."""


class _KnownScan(NamedTuple):
    scan: FileScan
    stamp: tuple[int, int, int]
    began: float
    stamp_shows_changes: bool


_known: dict[tuple[int, int, bool], _KnownScan] = {}
_known_lock = threading.Lock()
_scanning = KeyedLocks()


def scan_path(path: str, is_model: bool) -> FileScan:
    asked = time.monotonic()
    with open(path, "rb") as file:
        found = os.fstat(file.fileno())
        with _scanning[key := (found.st_dev, found.st_ino, is_model)]:
            found = os.fstat(file.fileno())
            stamp, known = (found.st_size, found.st_mtime_ns, found.st_ctime_ns), _known.get(key)
            if (
                known
                and known.stamp == stamp
                and (known.stamp_shows_changes or known.began > asked)
            ):
                return known.scan
            stamp_shows_changes = _make_changes_show(file.fileno(), found)
            began = time.monotonic()
            known = _KnownScan(scan_file(file, is_model), stamp, began, stamp_shows_changes)
            with _known_lock:
                _known[key] = known
                if len(_known) > _MOST_SCANS:
                    del _known[next(iter(_known))]
            return known.scan


def scan_file(file: BinaryIO, is_model: bool) -> FileScan:
    # Read, not mapped: a file that is being overwritten must not kill the daemon with SIGBUS.
    digest, tail, may_have_weights = hashlib.sha256(), b"", False
    mark = onnx_outline.EXTERNAL_DATA_MARK
    while piece := file.read(_PIECE_BYTES):
        digest.update(piece)
        if is_model and not may_have_weights:  # Spares most models the parsing.
            may_have_weights = mark in piece or mark in tail + piece[: len(mark)]
            tail = piece[-len(mark) :]
    return FileScan(digest.digest(), onnx_outline.external_files(file) if may_have_weights else ())


def _make_changes_show(descriptor: int, found: os.stat_result) -> bool:
    """Returns whether every write from now on will change the file's times."""
    if found.st_size < _WORTH_FLUSHING_BYTES:
        return False
    if (kind := _file_system(descriptor)) not in (*_RECORDS_MAPPED_WRITES, _OVERLAY):
        return kind in _IMMUTABLE
    if (too_fresh_ns := found.st_ctime_ns + _TIME_STEP_NS - time.time_ns()) > 0:
        if found.st_size < _WORTH_WAITING_BYTES or too_fresh_ns > _TIME_STEP_NS:
            return False
        time.sleep(too_fresh_ns / 1e9)
    try:
        if kind == _OVERLAY:
            # It hides its layers' types, and a volatile one ignores fdatasync. This request goes to
            # the layer that has the file, and fails unless that lies on a disk.
            fcntl.ioctl(descriptor, _FS_IOC_FIEMAP, _FLUSH_AND_COUNT)
        else:
            os.fdatasync(descriptor)
    except OSError:
        return False
    return True


def _file_system(descriptor: int) -> int:
    facts = (ctypes.c_ulong * 32)()  # A struct statfs, whose first field is the type.
    return 0 if _libc.fstatfs(descriptor, facts) else int(facts[0]) & 0xFFFFFFFF
