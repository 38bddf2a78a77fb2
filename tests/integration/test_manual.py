"""The manual's examples run, and print what their comments say."""

import doctest
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import nnburst
from tests.support import real_models
from tests.support.drivers import PLUGIN, ROOT, client
from tests.support.environments import uv_cache
from tests.support.needs import IN_CI, need, need_hub_model, need_opencl

GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
PAGES = [ROOT / "README.md", *GUIDES, *sorted((ROOT / "docs").glob("*.md"))]
HEAVY = re.compile(
    "sentence_transformers|import torch|distilgpt2/|language_model|answer_service|requirements="
)
FILE_NAME = re.compile(r"# (\w+\.py)\n")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def code(page):
    return "".join(blocks(page, "python") + blocks(page, "sh") * (page in GUIDES))


def script_of(page):
    return "".join(block for block in blocks(page, "python") if not FILE_NAME.match(block))


def each_of(pages):
    cases = [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * bool(HEAVY.search(code(page))))
        for page in pages
    ]
    return pytest.mark.parametrize("page", cases)


def provide(page, folder):
    """Puts the files that a page expects its reader to have into the folder."""
    text = code(page)
    for module in "fastapi", "flask", "sentence_transformers", "torch":
        need(module not in text or find_spec(module), module)
    for program in "curl", "jq":
        need(f"{program} " not in text or shutil.which(program), program)
    if "requirements=" in text:
        uv_cache()
    if '"opencl"' in text:
        need_opencl()
    if "minilm" in text.lower():
        need(path := real_models.minilm(download=IN_CI), "MiniLM")
        (folder / "minilm.onnx").symlink_to(path)
    if re.search("language_model|answer_service|requirements=", text):
        need(find_spec("transformers"), "transformers")
        need_hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    if "distilgpt2/" in text:
        need(find_spec("optimum"), "optimum")
        real_models.export_distilgpt2(folder / "distilgpt2")
    if real_models.SILERO.name in text:
        need(real_models.SILERO.exists(), real_models.SILERO)
        shutil.copy(real_models.SILERO, folder)
        for name, word in ("speech", "yes"), ("silence", "silence"):
            shutil.copy(real_models.MODELS / f"reference/{word}_1000ms.wav", folder / f"{name}.wav")


def run_shell(script, folder):
    """Returns what it prints. Whatever it leaves in the background is ended."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment["XDG_RUNTIME_DIR"] = str(folder)
    with (
        open(folder / "printed", "w") as output,
        subprocess.Popen(
            ["sh", "-ec", script], cwd=folder, env=environment, stdout=output, process_group=0
        ) as shell,
    ):
        try:
            assert shell.wait() == 0, (folder / "printed").read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    return (folder / "printed").read_text()


@pytest.fixture
def serve(start_driver, folder, monkeypatch):
    def start(*models):
        (folder / "examples").symlink_to(ROOT / "examples")
        monkeypatch.setenv("NNBURST_ADDRESS", address := start_driver(*models).address)
        return address

    return start


@each_of(filter(script_of, PAGES))
@pytest.mark.timeout(600)
def test_python_examples(page, serve, folder):
    provide(page, folder)
    address = serve(ROOT / "examples/digits.onnx")
    script = script_of(page).replace("unix:/tmp/nnburst.sock", address)
    said = [line.partition("  # ")[2] for line in script.splitlines() if "print(" in line]
    with client(f"os.chdir(sys.argv[1])\n{script}", folder) as child:
        output, complaints = child.communicate()
    assert (child.returncode, output.splitlines()) == (0, said), complaints
    assert not complaints or HEAVY.search(script)  # Other libraries show progress there.


@each_of(GUIDES)
@pytest.mark.timeout(600)
def test_commands_of_a_guide(page, serve, folder):
    provide(page, folder)
    serve()
    for block in blocks(page, "python"):
        if name := FILE_NAME.match(block):
            (folder / name[1]).write_text(block)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = "".join(block for block in blocks(page, "sh") if not block.startswith("pip install"))
    printed = run_shell(re.sub(r"\b8000\b", str(port), script), folder)
    shown = "...".join(["", *map(str.strip, blocks(page, "text")), ""])
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def test_commands_on_the_example_model(serve, folder):
    serve(ROOT / "examples/digits.onnx")
    script = "".join(block for block in blocks(ROOT / "docs/cli.md", "sh") if "examples/" in block)
    said = run_shell(script, folder)
    assert (folder / "out.npz").exists() and '{"probabilities"' in said and "channel" in said


def test_curl(start_driver):
    need(shutil.which("curl"), "curl")
    own = start_driver(ROOT / "examples/digits.onnx", "--http", "127.0.0.1:0")
    [script] = (b for b in blocks(ROOT / "docs/inference-protocol.md", "sh") if "curl" in b)
    script = script.replace("127.0.0.1:8000", own.status()["http"]).replace(
        "\ncurl", "\necho; curl"
    )
    said = subprocess.check_output(["sh", "-ec", script], env={"PATH": os.environ["PATH"]})
    metadata, answer = map(json.loads, said.splitlines())
    assert metadata["inputs"][0]["name"] == "pixels"
    assert np.argmax(answer["outputs"][0]["data"]) == 7


def test_the_config_file(start_driver, folder):
    [text] = blocks(ROOT / "docs/operations.md", "toml")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "nnburst.toml").write_text(text)
    own = start_driver("--config", folder / "nnburst.toml", "--metrics", "127.0.0.1:0")
    with nnburst.load("digits", address=own.address) as model:
        assert model.run(np.ones((1, 5, 3), np.float32))["probabilities"].argmax() == 8
    with nnburst.share(name="words", address=own.address) as words:
        assert words.total() == 15


def test_the_example_backend(start_driver, folder):
    [source], [entry] = (blocks(ROOT / "docs/backends.md", kind) for kind in ("python", "toml"))
    (folder / "my_package.py").write_text(source)
    (installed := folder / "my_package-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: my-package\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(
        entry.replace("project.entry-points.", "").replace('"', "")
    )
    own = start_driver(prefix=["env", f"PYTHONPATH={folder}:{PLUGIN}"])
    with nnburst.load(b"SCALE 2.5", address=own.address) as model:
        assert model.run([2, 4])["y"].tolist() == [5, 10]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
