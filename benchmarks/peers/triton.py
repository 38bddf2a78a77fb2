"""Triton over gRPC with system shared memory. NVIDIA's wheel has only the Python backend."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import weakref
from contextlib import closing, suppress
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from tests.support.waiting import eventually

_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
PACKAGES = Path(__file__).parents[2] / f".venv-triton/lib/python{_VERSION}/site-packages"


def serve(folder):
    home, model = PACKAGES / "pytriton/tritonserver", Path(folder, "triton/relu")
    (model / "1").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("triton_model") / "config.pbtxt", model)
    shutil.copy(Path(__file__).with_name("triton_model") / "model.py", model / "1")
    shutil.copy(
        home / f"python_backend_stubs/{_VERSION}/triton_python_backend_stub",
        home / "backends/python",
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    Path(folder, "triton.address").write_text(f"127.0.0.1:{port}")
    options = [
        f"--model-repository={model.parent}",
        f"--backend-directory={home}/backends",
        f"--backend-config=python,shm-region-prefix-name=triton_{Path(folder).name}_",
        *("--allow-http=false", "--allow-metrics=false", "--grpc-address=127.0.0.1"),
        f"--grpc-port={port}",
    ]
    environment = os.environ | {
        "PYTHONHOME": sys.base_prefix,
        "PYTHONPATH": str(PACKAGES),
        "LD_LIBRARY_PATH": f"{sysconfig.get_config_var('LIBDIR')}:{PACKAGES}/nvidia_pytriton.libs",
    }
    with Path(folder, "triton.log").open("w") as log:
        server = subprocess.Popen(
            [home / "bin/tritonserver", *options], env=environment, stdout=log, stderr=log
        )

    def is_ready():
        assert server.poll() is None, Path(log.name).read_text()
        with closing(_client(folder)) as client, suppress(InferenceServerException):
            return client.is_model_ready("relu")

    eventually(is_ready, 120)
    print("ready", flush=True)
    server.wait()


def _client(folder):
    return triton.InferenceServerClient(Path(folder, "triton.address").read_text())


def _release(client, memory):
    client.unregister_system_shared_memory(memory.name)
    memory.unlink()


def connect(folder, x, number):
    client, memory = _client(folder), SharedMemory(create=True, size=2 * x.nbytes)
    client.register_system_shared_memory(memory.name, f"/{memory.name}", memory.size)
    both = np.memmap(f"/dev/shm/{memory.name}", np.float32).reshape(2, -1)
    both[0], y = x, both[1]
    inputs, outputs = [triton.InferInput("x", x.shape, "FP32")], [triton.InferRequestedOutput("y")]
    inputs[0].set_shared_memory(memory.name, x.nbytes)
    outputs[0].set_shared_memory(memory.name, x.nbytes, x.nbytes)

    def run():
        client.infer("relu", inputs, outputs=outputs)
        return y

    weakref.finalize(run, _release, client, memory)
    return run
