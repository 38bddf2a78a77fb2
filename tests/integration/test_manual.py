"""The manual's examples run, and print what their comments say."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnburst
from tests.support.drivers import PLUGIN, ROOT, run_client
from tests.support.needs import need, need_opencl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def served(start_driver, folder, monkeypatch):
    (folder / "examples").symlink_to(ROOT / "examples")
    own = start_driver(ROOT / "examples/digits.onnx")
    monkeypatch.setenv("NNBURST_ADDRESS", own.address)
    return own


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples(page, served, folder):
    if page.name == "opencl.md":
        need_opencl()
    script = "".join(blocks(page, "python")).replace("unix:/tmp/nnburst.sock", served.address)
    said = [line.partition("  # ")[2] for line in script.splitlines() if "print(" in line]
    assert run_client(f"os.chdir(sys.argv[1])\n{script}", folder).splitlines() == said


def test_commands_on_the_example_model(served, folder):
    script = "".join(block for block in blocks(ROOT / "docs/cli.md", "sh") if "examples/" in block)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    said = subprocess.check_output(["sh", "-ec", script], cwd=folder, env=environment, text=True)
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
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
