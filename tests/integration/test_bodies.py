"""Large and compressed requests. All on loopback."""

import gzip
import json
import re
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from http.client import HTTPConnection
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from nnburst_shared.contract import limits
from tests.support import onnx_models as models
from tests.support.drivers import is_gone, kill, suspended
from tests.support.open_inference import infer, strict_loads
from tests.support.waiting import PATIENCE, eventually, in_thread

pytestmark = pytest.mark.slow

MIB = 1 << 20
GZIP = {"Content-Encoding": "gzip"}
BINARY = {"Inference-Header-Content-Length": "0"}


@pytest.fixture
def own(start_driver, saved):
    ports = "--http", "127.0.0.1:0", "--listen", "127.0.0.1:0"
    own = start_driver(f"add={saved(models.add(1))}", *ports)
    own.ports = own.status()
    assert post(own, request(1))[0] == 200
    return own


def request(count):
    given = {"name": "x", "shape": [count], "datatype": "FP32", "data": [0.5] * count}
    return json.dumps({"inputs": [given]}).encode()


def post(own, body, headers=(), path="/v2/models/add/infer"):
    """A body that is a list is sent in chunks."""
    with closing(HTTPConnection(own.ports["http"], timeout=2 * PATIENCE)) as connection:
        connection.request("POST", path, body, dict(headers))
        response = connection.getresponse()
        return response.status, strict_loads(response.read())


def peak(own):
    status = Path(f"/proc/{own.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10


@cache
def spaces(mebibytes, window):
    """One compressed stream. Each MiB after a full flush is the same, which saves the test time."""
    stream = zlib.compressobj(9, wbits=window)
    first, later = (stream.compress(b" " * MIB) + stream.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    return first + later * (mebibytes - 1)


def assert_refused(own, body, headers, callers, most_mebibytes, **path):
    before = peak(own)
    with ThreadPoolExecutor(callers) as threads:
        for status, answer in threads.map(
            lambda _: post(own, body, headers, **path), range(callers)
        ):
            assert status == 413 and "past the limit" in answer["error"]
    assert peak(own) - before < most_mebibytes * MIB
    assert post(own, request(100_000))[0] == 200


@pytest.mark.parametrize(("encoding", "window"), [("gzip", 31), ("deflate", 15), ("deflate", -15)])
def test_compressed_json_past_the_limit(own, encoding, window):
    assert_refused(own, spaces(2000, window), {"Content-Encoding": encoding}, 4, 128)


def test_chunked_json_past_the_limit(own):
    assert_refused(own, [b" " * MIB] * 70, {}, 12, 450)


def test_a_large_request_for_the_index(own):
    for body, headers in ([b" " * MIB] * 70, {}), (spaces(2000, 31)[:60_000], GZIP):
        assert_refused(own, body, headers, 2, 64, path="/v2/repository/index")


def test_binary_data_past_the_limit(own):
    assert_refused(own, spaces(2000, 31), GZIP | BINARY, 3, 128)
    assert_refused(own, [bytes(MIB)] * 1030, BINARY, 3, 1500)


def test_a_compressed_grpc_message_past_the_limit(own):
    before = peak(own)
    with grpc.insecure_channel(own.ports["listen"]) as channel:
        method = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        with pytest.raises(grpc.RpcError, match=r"RESOURCE_EXHAUSTED[\s\S]*past the limit"):
            method(bytes(limits.INLINE_TENSOR_BYTES + MIB), compression=grpc.Compression.Gzip)
    assert peak(own) - before < 64 * MIB and post(own, request(1))[0] == 200


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_grpc_messages(own, algorithm):
    noise = np.random.default_rng(0).random(MIB, np.float32)
    for address in own.address, own.ports["listen"]:
        with closing(triton.InferenceServerClient(address)) as client:
            for x in np.zeros(100, np.float32), np.zeros(MIB, np.float32), noise:
                y = infer(client, "add", x, compression_algorithm=algorithm)
                np.testing.assert_array_equal(y, x + 1)
            with pytest.raises(InferenceServerException, match="no model"):
                infer(client, "other", noise[:100], compression_algorithm=algorithm)


def test_bodies_within_the_limit_arrive_in_every_form(own):
    body = request(100_000)
    for sent, headers in [
        ([body[:10], body[10:]], {}),
        (gzip.compress(body[:10]) + gzip.compress(body[10:]), GZIP),
        ([gzip.compress(body)], GZIP),
        (zlib.compress(body), {"Content-Encoding": "deflate"}),
        (zlib.compress(body, wbits=-15), {"Content-Encoding": "Deflate"}),
    ]:
        status, answer = post(own, sent, headers)
        assert status == 200 and answer["outputs"][0]["data"] == [1.5] * 100_000


def test_large_bodies_take_turns_and_all_are_answered(own):
    given = {"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}
    text = json.dumps({"inputs": [given]}).encode() + b" " * (40 * MIB)
    with ThreadPoolExecutor(8) as threads:
        assert {status for status, _ in threads.map(lambda _: post(own, text), range(8))} == {200}


def test_an_upload_that_is_cut_off_gives_its_memory_back(own):
    head = f"POST /v2/models/add/infer HTTP/1.1\r\nHost: a\r\nContent-Length: {500 * MIB}\r\n"
    with socket.create_connection(tuple(own.ports["http"].split(":"))) as peer:
        peer.sendall(f"{head}Inference-Header-Content-Length: 0\r\n\r\n".encode())
        for _ in range(limits.BODY_BYTES_AT_ONCE // MIB + 20):
            peer.sendall(bytes(MIB))
        assert post(own, request(1))[0] == 200
    assert post(own, request(100_000))[0] == 200


def test_large_json_is_handled_outside_the_daemon(own):
    def codecs():
        return own.titled("json_process")

    assert not codecs() and post(own, request(100_000))[0] == 200
    [codec] = codecs()
    with suspended(codec):
        waiting = in_thread(post, own, request(100_000))
        assert post(own, request(1))[0] == 200 and not waiting.done()
    assert waiting.result()[0] == 200
    kill(codec)
    status, answer = post(own, request(100_000).replace(b"0.5]", b"true]"))
    assert status == 400 and "cannot hold true" in answer["error"]
    [codec] = codecs()
    own.kill()
    eventually(lambda: is_gone(codec))
