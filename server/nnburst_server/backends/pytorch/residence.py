"""A model's place on a GPU: all of its memory, which sleeps and wakes together.

PyTorch uses freed memory again only on the stream that it was allocated on. So a model allocates
only on streams of its own, and these go on to no other tenant.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nnburst_shared.objects.devices import open_device

from .. import gpu_memory
from .recorder import Recorder


class Residence:
    def __init__(self, name: str) -> None:
        self.device = open_device(name)
        _set_up_worker()
        self.tenant = gpu_memory.new_tenant()
        self._stream = self.lend_recorder(self).stream

    def lend_recorder(self, user: object) -> Recorder:
        return Recorder.lend(self.device, user, self.tenant.number if self.tenant else 0)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """For all but a run. The work has ended when the block has."""
        with gpu_memory.awake(self.tenant), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()


@functools.cache
def _set_up_worker() -> None:
    # Or one model that waits for memory would keep all others from ending their calls.
    given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF")
    settings = filter(None, (given, "release_lock_on_cudamalloc:True"))
    torch._C._accelerator_setAllocatorSettings(",".join(settings))
    # cuDNN's attention compiles for each new shape in each thread, which stalls calls for seconds.
    torch.backends.cuda.enable_cudnn_sdp(False)
