"""Who may connect, what a misbehaving client costs, and the limits."""

import os
import random
import stat
from pathlib import Path

import grpc
import numpy as np
import pytest

import nnburst
from nnburst import hal
from nnburst_shared.contract import limits
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import address
from tests.support import onnx_models as models
from tests.support.bare import BareClient, relu_request
from tests.support.drivers import cli, run_client
from tests.support.needs import need

NOBODY = 65534


def test_sockets_admit_only_the_drivers_user(start_driver, saved):
    need(os.geteuid() == 0, "root, to become another user")
    own = start_driver(prefix=["sh", "-c", 'umask 0; exec "$@"', "sh"])
    own.log.parent.chmod(0o777)
    with BareClient(own.address) as bare:
        _, reply = bare.configure(bare.prepare(saved(models.relu())), channel=True)
        paths = own.path, bare.opened.private_socket, bare.opened.lifeline, reply.channel_socket
        assert [stat.S_IMODE(os.stat(path).st_mode) for path in paths] == [0o600] * 4
        script = f"""
            import socket, nnburst.hal
            # The other user cannot import anything, as in a clone below a private folder.
            sys.meta_path.clear()
            os.setuid({NOBODY})
            for path in sys.argv[1:]:
                with socket.socket(socket.AF_UNIX) as peer:
                    print(os.strerror(peer.connect_ex(path)))
            try:
                nnburst.hal.connect(sys.argv[1])
            except nnburst.DeviceUnavailableError as error:
                print("only the user" in str(error))
        """
        assert run_client(script, *paths) == "Permission denied\n" * 4 + "True\n"


def test_pools_are_private():
    with hal.Memory(1) as memory:
        assert stat.S_IMODE(os.stat(f"/dev/shm/{memory.name}").st_mode) == 0o600


@pytest.mark.parametrize("fault", ["open directory", "foreign directory", "foreign socket", "link"])
def test_default_address_must_be_private(on_demand, folder, fault):
    need(os.geteuid() == 0 or "foreign" not in fault, "root, to give a file away")
    path = Path(address.default_path())
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    if fault == "open directory":
        path.parent.chmod(0o777)
    elif fault == "foreign directory":
        os.chown(path.parent, NOBODY, NOBODY)
    elif fault == "foreign socket":
        os.mknod(path, stat.S_IFSOCK | 0o666)
        os.chown(path, NOBODY, NOBODY)
    else:
        path.parent.symlink_to(path.parent.rename(folder / "elsewhere"))
    with pytest.raises(nnburst.DeviceUnavailableError, match=r"refusing .* owned by this user"):
        hal.connect()


def test_serve_takes_neither_a_live_socket_nor_a_file(driver, folder):
    assert "already runs" in cli("serve", "--address", driver.address).stderr
    assert driver.status()["pid"] == driver.process.pid
    (folder / "notes").write_text("precious")
    assert "is no socket" in cli("serve", "--address", folder / "notes").stderr
    assert (folder / "notes").read_text() == "precious"


@pytest.mark.parametrize("polling", ["1", "0"])
def test_scribbling_on_the_mailbox_costs_only_the_scribbler(driver, saved, monkeypatch, polling):
    monkeypatch.setenv("NNBURST_POLLING", polling)
    path, noise = saved(models.add(1)), random.Random(0)
    with nnburst.load(path, address=driver.address) as model:
        worker, call, failures = driver.worker(path.stem), model.bind((1,)), 0
        call.run()
        caller = call._workspace.link.burst._transport
        for step in range(24):
            start, size = [(0, 8), (8, 16), (128, 16), (0, 8192)][step % 4]
            caller._mailbox[start : start + size] = noise.randbytes(size)
            if step % 3:
                caller._ring(caller._request_word.read())
            call.inputs["x"][...] = step
            try:
                call.run(timeout=20)
            except nnburst.GeneralFailureError as error:
                assert "mailbox" in str(error)
                failures += 1
            else:
                assert call.outputs["y"] == step + 1
            assert model.run([step])["y"] == step + 1
        assert failures or polling == "0"  # Without polling, a call rewrites all that it reads.
        assert driver.worker(path.stem) == worker


def test_shrinking_a_pool_costs_others_at_most_a_retry(load, connect, saved, driver):
    path = saved(models.add(1))
    other, call = load(path), load(path).bind((100_000,))
    call.run()
    os.truncate(f"/dev/shm/{call._workspace.pools.memory['fixed'].name}", 0)
    for _ in range(2):
        try:
            call.run()
        except nnburst.InvalidArgumentError as error:
            message = str(error)  # Not pytest.raises, which would print the arrays.
        assert "has 0 bytes" in message
        assert other.run([1])["y"] == 2
    assert driver.model(path.stem)["restarts"] == 1


def test_size_limits(load, connect, folder, driver):
    with open(folder / "huge.onnx", "wb") as sparse:
        sparse.truncate(limits.MODEL_FILE_BYTES + 1)
    burst = connect().device().prepare_model(models.relu().SerializeToString())
    request = hal.Request([np.zeros(64, np.float32)], [np.zeros(64, np.float32)])
    for too_much in (
        lambda: load(folder / "huge.onnx"),
        lambda: nnburst.empty((1 << 20, 1 << 20)),
        lambda: load(models.add(1)).bind((1 << 40,)),
        lambda: load(models.add(1), options={"logid": "x" * limits.MESSAGE_BYTES}),
        lambda: burst.configure_execution_burst().execute(request, hints=[(1, bytes(2 << 20))]),
    ):
        with pytest.raises(nnburst.ResourceExhaustedError):
            too_much()
    with pytest.raises(nnburst.InvalidArgumentError, match="rank 33"):
        load(models.relu(None)).bind((1,) * 33)


def test_bursts_of_one_client_are_limited(driver, saved):
    with BareClient(driver.address) as bare:
        prepared = bare.prepare(saved(models.relu()))
        bursts = [bare.configure(prepared, True)[0] for _ in range(limits.OBJECTS_PER_CLIENT - 1)]
        request = pb.ConfigureBurstRequest(prepared_model=prepared, id=10**6)
        reply = bare.prepared_model.configureExecutionBurst(request)
        assert reply.status.code == pb.RESOURCE_EXHAUSTED_PERSISTENT
        bare.burst.release(bursts[0])
        bare.configure(prepared)
        with pytest.raises(grpc.RpcError) as caught:
            bare.driver.renewSession(pb.SessionRef(session=bytes(limits.MESSAGE_BYTES)))
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_one_clients_clean_up_leaves_anothers_equal_labels_alone(driver, saved):
    path, mine, theirs = saved(models.relu()), hal.Memory(512), hal.Memory(512)

    def run(bare, burst, memory, value):
        memory.array(64, "float32")[...] = value
        request = pb.BurstExecuteRequest(
            burst=burst, request=relu_request(memory), memory_identifier_tokens=[0]
        )
        assert bare.burst.executeSynchronously(request).status.code == pb.NONE
        assert (memory.array(64, "float32", 256) == value).all()

    with BareClient(driver.address) as staying:
        kept, _ = staying.configure(staying.prepare(path))
        run(staying, kept, mine, 1)
        with BareClient(driver.address) as leaving:
            burst, _ = leaving.configure(prepared := leaving.prepare(path))
            assert burst.id == kept.id
            run(leaving, burst, theirs, 2)
            token = pb.ReleaseMemoryRequest(burst=burst, memory_identifier_token=0)
            leaving.burst.releaseMemoryResource(token)
            run(staying, kept, mine, 3)
            leaving.burst.release(burst)
            leaving.prepared_model.release(prepared)
        theirs.close()
        run(staying, kept, mine, 4)
