"""The examples of the guide to streamed answers."""

import re
import socket
import subprocess
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import quote

import psutil
import pytest

from tests.support import real_models
from tests.support.drivers import ROOT, client, cpu_seconds
from tests.support.needs import need, need_hub_model, need_module
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

EXAMPLES = ROOT / "examples"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def own_driver(start_driver, monkeypatch):
    need_module("transformers")
    monkeypatch.setenv("NNBURST_ADDRESS", (driver := start_driver()).address)
    return driver


def test_the_guide_quotes_its_examples():
    guide = (ROOT / "docs/guides/streamed-answers.md").read_text()
    quoted = re.findall(r"```py\n(.*?)```", guide, re.DOTALL)
    for text, name in zip(quoted, ["answer_service.py", "transcription.py"], strict=True):
        assert text in (EXAMPLES / name).read_text()


def test_the_service_answers_and_stops_when_its_client_disconnects(own_driver, cleanup):
    need_module("fastapi"), need_module("uvicorn")
    need_hub_model("sentence-transformers/all-MiniLM-L6-v2")
    need_hub_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    need_hub_model(CHAT_MODEL)
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    options = f"--workers=2 --fd={listener.fileno()} answer_service:app".split()
    command = [sys.executable, "-m", "uvicorn", *options]
    server = subprocess.Popen(command, cwd=EXAMPLES, pass_fds=[listener.fileno()])
    cleanup.enter_context(server)
    cleanup.callback(server.terminate)

    def ask(question, size=None):
        with closing(HTTPConnection(*listener.getsockname(), timeout=300)) as connection:
            connection.request("GET", f"/answer?question={quote(question)}")
            with connection.getresponse() as response:
                return response.status, response.read(size).decode()

    assert "flowerpot" in ask("Where is the key")[1]
    assert ask("7" * 9000)[0] == 400
    eventually(lambda: [len(r["client_pids"]) for r in own_driver.status()["models"]] == [2] * 3)
    for web_worker in psutil.Process(server.pid).children():
        assert "libtorch" not in str(web_worker.memory_maps())

    def work_for(size):
        def is_idle():
            before = cpu_seconds(pid)
            time.sleep(0.3)
            return cpu_seconds(pid) - before < 0.005

        start = cpu_seconds(pid := own_driver.worker(f"language_model:{CHAT_MODEL}").pid)
        assert ask("Write a long story about the cat.", size)[1]
        eventually(is_idle, 120)
        return cpu_seconds(pid) - start

    assert work_for(size=1) < work_for(size=None) / 3


def test_whisper_batches_across_processes(own_driver):
    need_hub_model("openai/whisper-tiny")
    words = ["yes", "silence"] * 6  # Whisper hears "you" in silence.
    sounds = [real_models.MODELS / f"reference/{word}_1000ms.wav" for word in words]
    need(all(sound.exists() for sound in sounds), sounds[0].parent)
    script = """
        sys.path.insert(0, "examples")
        from transcription import share_whisper, transcribe_files
        print(*transcribe_files(whisper := share_whisper(), sys.argv[1:]))
        input()
    """
    with client(script, *sounds) as child:
        assert re.findall(r"\w+", child.stdout.readline().lower()) == ["yes", "you"] * 6
        assert max(own_driver.model("transcription:Whisper")["batch_sizes"]) > 1
