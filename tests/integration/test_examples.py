import json
import os
import re
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from importlib.util import find_spec

import numpy as np
import psutil
import pytest

from tests.support import real_models
from tests.support.drivers import ROOT
from tests.support.needs import IN_CI, need
from tests.support.waiting import PATIENCE

EXAMPLES = ROOT / "examples"


def run(*command, **keywords):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, **keywords)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture
def address(driver, monkeypatch):
    monkeypatch.setenv("NNBURST_ADDRESS", driver.address)


def test_cameras(address):
    assert re.findall(r"in (\d+) of", run(EXAMPLES / "cameras.py")) == ["200"] * 4


def test_rl_actors(address):
    first, last = re.findall(r"version (\d+): (\d+)%", run(EXAMPLES / "rl_actors.py"))
    assert int(first[1]) < 70 < 85 < int(last[1]) and int(last[0]) > 30


def test_voice_detection(address):
    need(real_models.SILERO.exists(), real_models.SILERO)
    sounds = [real_models.MODELS / f"reference/{name}_1000ms.wav" for name in ("yes", "silence")]
    yes, silence = run(EXAMPLES / "voice_detection.py", real_models.SILERO, *sounds).splitlines()
    assert re.search(r": speech from 0\.\d+ to", yes) and silence.endswith(": no speech")


def test_bare_grpc(start_driver, folder):
    outputs = (f"--{kind}_out={folder}" for kind in ("python", "grpc_python"))
    run("-m", "grpc_tools.protoc", f"-I{ROOT}/proto", *outputs, "hal.proto")
    own = start_driver(EXAMPLES / "digits.onnx")
    said = run(EXAMPLES / "bare_grpc.py", own.address, env=os.environ | {"PYTHONPATH": str(folder)})
    assert said == "the model reads 7\n"


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("--preload embedding_service:app", "model"),
        pytest.param(
            "--timeout=300 sentence_service:app",
            "sentence_transformers:SentenceTransformer",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_embedding_service(address, driver, folder, arguments, name):
    need(real_models.minilm(download=IN_CI), "MiniLM")
    need(name == "model" or find_spec("sentence_transformers"), name)

    def embed(text):
        with closing(HTTPConnection(*listener.getsockname(), timeout=2 * PATIENCE)) as connection:
            connection.request("POST", "/", text)
            return np.array(json.load(connection.getresponse()))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = f"--workers=3 --bind=fd://{listener.fileno()} {arguments}"
        with subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options.split()],
            cwd=EXAMPLES,
            env=os.environ | {"XDG_RUNTIME_DIR": str(folder)},
            pass_fds=[listener.fileno()],
        ) as server:
            try:
                cat, kitten, tax = map(embed, ["A cat sleeps", "The kitten naps", "Tax law"])
                assert [model["name"] for model in driver.status()["models"]].count(name) == 1
                for worker in psutil.Process(server.pid).children():
                    assert "libtorch" not in str(worker.memory_maps())
            finally:
                server.terminate()
    assert cat.shape == (384,) and cat @ kitten > 0.5 > cat @ tax
