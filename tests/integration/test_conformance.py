"""`nnburst conformance`, and with it Android's vectors."""

import gzip
import json
import subprocess

import pytest

from tests.support import graphs
from tests.support.drivers import NNBURST, cli
from tests.support.needs import need, need_opencl


def operand(lifetime, kind="TENSOR_FLOAT32", dimensions=(2,), **more):
    return {"type": kind, "dimensions": dimensions, "lifetime": lifetime, **more}


CASE = {
    "name": "negation",
    "operands": [operand("SUBGRAPH_INPUT"), operand("SUBGRAPH_OUTPUT")],
    "operations": [{"type": "NEG", "inputs": [0], "outputs": [1]}],
    "inputIndexes": [0],
    "outputIndexes": [1],
    "inputs": [[1, 2]],
    "expectedOutputs": [[-1, -2]],
}


@pytest.fixture
def check(driver, folder):
    def check(lines, *options, on=driver):
        (path := folder / "cases.jsonl").write_text("\n".join(line.strip() for line in lines))
        command = [*NNBURST, "conformance", path, "--json", "--address", on.address, *options]
        done = subprocess.run(command, capture_output=True, text=True)
        counts = json.loads(done.stdout)
        assert done.returncode == bool(counts["failed"])
        return counts, done.stderr

    return check


@pytest.fixture
def lines():
    need(graphs.vector_files(), "the conformance vectors")
    return graphs.vector_lines()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_vector_passes_through_a_burst(check, lines):
    counts, complaints = check(lines)
    assert counts == {"passed": len(lines), "failed": 0, "unsupported": 0}, complaints


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "options"),
    [
        (0, ["--path=synchronous", "--open-shapes"]),
        (1, ["--path=reusable"]),
        (2, ["--path=fenced"]),
        (3, ["--device=opencl"]),
    ],
)
def test_a_sample_passes_in_every_other_way(check, lines, start, options):
    if "--device=opencl" in options:
        need_opencl()
    counts, complaints = check(sample := lines[start::23], *options)
    assert not counts["failed"], complaints
    assert counts["passed"] >= len(sample) * (0.9 if "--path=fenced" in options else 1)


def test_a_spoiled_value_of_any_type_is_caught(check, lines):
    spoiled = {}
    for case in map(json.loads, lines[::7]):
        kind = case["operands"][case["outputIndexes"][0]]["type"]
        if (values := case["expectedOutputs"][0]) and not case["ignoredOutputs"]:
            step = 4 if "QUANT" in kind or "INT" in kind else 0.02 + abs(values[-1]) / 50
            values[-1] = (
                1 - values[-1]
                if "BOOL" in kind
                else values[-1] + (step if values[-1] < 9 else -step)
            )
            spoiled[kind] = json.dumps(case | {"expectFailure": False})
    counts, _ = check(spoiled.values())
    assert len(spoiled) >= 7 and counts == {"passed": 0, "failed": len(spoiled), "unsupported": 0}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"expectedOutputs": [[-1, -2.0001]]}, "1 of 2 values wrong; the first, at 1"),
        ({"expectFailure": True}, "should have failed"),
        ({"inputIndexes": [1]}, "operand 1"),
        (
            {
                "operands": [operand("SUBGRAPH_INPUT"), operand("SUBGRAPH_OUTPUT", dimensions=[0])],
                "expectedOutputs": [[-1, -2, 0]],
            },
            "has the shape (2,)",
        ),
    ],
)
def test_a_failure_is_named(check, change, complaint):
    counts, complaints = check([json.dumps(CASE), json.dumps(CASE | change)])
    assert counts == {"passed": 1, "failed": 1, "unsupported": 0}
    assert "FAILED negation" in complaints and complaint in complaints


def test_what_the_level_lacks_is_unsupported(check, lines, start_driver):
    packs = [line for line in lines[:100] if '"PACK"' in line][:2]
    counts, _ = check([json.dumps(CASE), *packs], on=start_driver("--feature-level=5"))
    assert counts == {"passed": 1, "failed": 0, "unsupported": 2}


def test_the_table_and_files_as_they_are_saved(driver, folder):
    line = json.dumps(CASE)
    (folder / "windows").write_bytes(f"\r\n{line}\r\n\r\n".encode("utf-8-sig"))
    (folder / "packed").write_bytes(gzip.compress(line.encode()))
    done = cli("conformance", folder / "windows", folder / "packed", "--address", driver.address)
    assert [row.split() for row in done.stdout.splitlines()[:2]] == [
        ["OPERATION", "PASSED", "FAILED", "UNSUPPORTED"],
        ["NEG", "2", "0", "0"],
    ]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "no cases"),
        (b"\n{}", "line 2 is no test vector"),
        (b"[1", "line 1 is no test vector"),
        (gzip.compress(b"{}" * 99)[:-9], "whole gzip file"),
        ("{}".encode("utf-16"), "neither UTF-8"),
    ],
    ids=range(5),
)
def test_a_file_that_holds_no_vectors(driver, folder, content, complaint):
    (folder / "cases").write_bytes(content)
    done = cli("conformance", folder / "cases", "--address", driver.address)
    assert done.returncode == 1 and complaint in done.stderr and "Traceback" not in done.stderr
