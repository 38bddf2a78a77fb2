"""Brings a batch to the GPU and its result back, while the batch before it may still compute."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch

from nnburst_shared.objects.nesting import replace_dense

from ...backends import cuda_driver
from ...backends.pytorch.pinning import LARGEST_PINNED_RESULT_BYTES, SMALL_PART_BYTES, Pin
from .exchange import Exchange
from .lanes import Flow, Lanes

_BATCHES_BETWEEN_MEASUREMENTS = 256
_LINGERING = 0.6
"""Of the time that launching a batch takes."""
_DTYPES = {np.dtype(code): torch.from_numpy(np.empty(0, code)).dtype for code in "?bBhilefd"}


class Download(NamedTuple):
    result: Any
    """On the host, once `done` has happened."""
    done: torch.cuda.Event


class Transfers:
    """For the main thread, except for `download`."""

    def __init__(self, device: torch.device, lanes: Lanes) -> None:
        self._device, self._lanes = device, lanes
        self._stream = torch.cuda.ExternalStream(cuda_driver.create_stream(device.index), device)
        self._pins: weakref.WeakKeyDictionary[Exchange, Pin] = weakref.WeakKeyDictionary()
        self._under_way = self._overlaps_left = 0
        self._launched_at = self._launch_seconds = 0.0
        self._is_measuring = self._was_long = False

    @property
    def linger_seconds(self) -> float:
        """How long a batch should wait for the callers of the one before."""
        return 0.0 if self._overlaps_left else _LINGERING * self._launch_seconds

    def gather(self, parts: Sequence[Any], exchanges: Sequence[Exchange]) -> torch.Tensor | None:
        """One leaf of each call, as one tensor on the GPU. None if the host should join them."""
        if isinstance(first := parts[0], torch.Tensor):  # Some may have come through the host.
            return torch.cat([part.to(self._device) for part in parts])
        if type(first) is not np.ndarray or first.dtype not in _DTYPES:
            return None
        if first.nbytes < SMALL_PART_BYTES or not all(part.flags.c_contiguous for part in parts):
            return None
        for exchange in exchanges:
            if exchange not in self._pins:
                self._pins[exchange] = Pin(np.frombuffer(exchange.call, np.uint8))
        computing = torch.cuda.current_stream(self._device)
        if not self._under_way:
            return self._upload(parts, computing)
        with self._stream:
            whole = self._upload(parts, self._stream)
        computing.wait_stream(self._stream)
        whole.record_stream(computing)
        return whole

    def download(self, name: str, box: list[Any]) -> Download | None:
        """A `Finish`. None if it fails."""
        try:
            result, done = replace_dense(box.pop(), _start_download), torch.cuda.Event()
            done.record()
        except Exception:
            return None
        return Download(result, done)

    def should_overlap(self, began: float) -> bool:
        """After a launch that `began` then. True if the GPU takes longer than launching does."""
        self._launched_at = monotonic()
        self._launch_seconds = self._launched_at - began
        self._is_measuring = not (self._overlaps_left or self._under_way)
        self._under_way += 1
        self._overlaps_left = max(0, (left := self._overlaps_left) - 1)
        return left > 0

    def has_arrived(self, download: Download) -> bool:
        try:
            return bool(download.done.query())
        except RuntimeError:
            return True

    def take(self, download: Download) -> list[Any] | None:
        """After `should_overlap`: waits for the result, and returns it in a box."""
        self._under_way -= 1
        try:
            download.done.synchronize()
        except RuntimeError:
            return None
        if self._is_measuring:
            is_long = monotonic() - self._launched_at > self._launch_seconds / 2
            self._overlaps_left = _BATCHES_BETWEEN_MEASUREMENTS * (is_long and self._was_long)
            self._was_long, self._is_measuring = is_long, False
        return [download.result]

    def arrival(self, download: Download, began: float) -> Flow[list[Any] | None]:
        if self.should_overlap(began):
            yield partial(self._poll, download)
        return self.take(download)

    def _poll(self, download: Download, then: Callable[[None], None]) -> None:
        """A thread to wait for it would cost more, in taking turns with the GIL."""
        if self.has_arrived(download):
            return then(None)
        return self._lanes.run_between_calls(partial(self._poll, download, then))

    def _upload(self, parts: Sequence[Any], stream: torch.cuda.Stream) -> torch.Tensor:
        shape, dtype = (sum(map(len, parts)), *parts[0].shape[1:]), _DTYPES[parts[0].dtype]
        whole = torch.empty(shape, dtype=dtype, device=self._device)
        copy, target, handle = cuda_driver.async_copier(), whole.data_ptr(), stream.cuda_stream
        for part in parts:
            if status := copy(target, part.ctypes.data, part.nbytes, handle):
                raise RuntimeError(f"CUDA gave the error {status}")
            target += part.nbytes
        return whole


def _start_download(dense: Any) -> Any:
    is_made = type(dense) is torch.Tensor and not (dense.requires_grad and dense.is_leaf)
    if not (is_made and dense.is_cuda and dense.layout == torch.strided):
        return dense
    plain = dense.detach().resolve_conj().resolve_neg().contiguous()
    return plain.to("cpu", non_blocking=plain.nbytes <= LARGEST_PINNED_RESULT_BYTES)
