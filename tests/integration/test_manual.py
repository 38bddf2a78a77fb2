"""The manual's examples run, and print what their comments say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import nnburst
from tests.support.drivers import PLUGIN, ROOT, run_client
from tests.support.needs import need_opencl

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
