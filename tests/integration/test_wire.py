"""The contract as a client with only the .proto sees it, and the conformance suite's mutations."""

from contextlib import closing

import grpc
import numpy as np
import pytest

from nnburst import hal
from nnburst_shared.channel.caller import Caller
from nnburst_shared.contract import limits, wire
from nnburst_shared.contract.errors import Error
from nnburst_shared.proto import hal_pb2 as pb
from tests.support import onnx_models as models
from tests.support.bare import BareClient, relu_request
from tests.support.drivers import mapped_pools
from tests.support.puppet import HOLD
from tests.support.waiting import eventually

INVALID, EXHAUSTED = pb.INVALID_ARGUMENT, pb.RESOURCE_EXHAUSTED_PERSISTENT


@pytest.fixture
def bare(driver):
    with BareClient(driver.address) as client:
        yield client


@pytest.fixture
def memory():
    with hal.Memory(1024) as pool:
        pool.array(64, np.float32)[...] = np.arange(-32, 32)
        yield pool


@pytest.fixture
def relu_path(saved):
    return saved(models.relu())


@pytest.fixture
def executors(bare, relu_path, cleanup):
    """Every way to execute, each taking an Invocation and returning its status code."""
    prepared = bare.prepare(relu_path)
    burst, _ = bare.configure(prepared)
    _, reply = bare.configure(prepared, channel=True)
    caller = Caller.connect(reply.channel_socket, reply.channel_ticket, print, None)
    cleanup.enter_context(closing(caller))

    def channel(invocation):
        try:
            caller.execute(invocation.SerializeToString(), None, pb.RUN)
        except Error as error:
            return error.status
        return pb.NONE

    def rpc(method, request_type, **target):
        def call(invocation):
            given = {field.name: value for field, value in invocation.ListFields()}
            known = {k: v for k, v in given.items() if k in request_type.DESCRIPTOR.fields_by_name}
            return method(request_type(**target, **known)).status.code

        return call

    on_model, on_burst = bare.prepared_model, bare.burst
    return {
        "plain": rpc(on_model.executeSynchronously, pb.ExecuteRequest, prepared_model=prepared),
        "plain config": rpc(
            on_model.executeSynchronouslyWithConfig,
            pb.ExecuteWithConfigRequest,
            prepared_model=prepared,
        ),
        "burst": rpc(on_burst.executeSynchronously, pb.BurstExecuteRequest, burst=burst),
        "burst config": rpc(
            on_burst.executeSynchronouslyWithConfig, pb.BurstExecuteWithConfigRequest, burst=burst
        ),
        "burst config channel": channel,
    }


def change(path, value):
    def mutate(invocation):
        *parents, field = path.split(".")
        for name in parents:
            invocation = invocation[int(name)] if name.isdigit() else getattr(invocation, name)
        if isinstance(value, list):
            invocation.ClearField(field)
            getattr(invocation, field).extend(value)
        else:
            setattr(invocation, field, value)

    return mutate


def hints(*tokens, size=1):
    return change("config.execution_hints", wire.encode_hints((t, b"x" * size) for t in tokens))


def prefixes(*pairs):
    return change("config.extension_name_to_prefix", wire.encode_prefixes(pairs))


# Each with the word that the name of a path must have for the mutation to apply to it.
MUTATIONS = {
    "no input": (change("request.inputs", []), INVALID, ""),
    "no output": (change("request.outputs", []), INVALID, ""),
    "no pool": (change("request.pools", []), INVALID, ""),
    "no value with a location": (change("request.inputs.0.has_no_value", True), INVALID, ""),
    "pool index": (change("request.inputs.0.location.pool_index", 1), INVALID, ""),
    "negative pool index": (change("request.inputs.0.location.pool_index", -1), INVALID, ""),
    "negative offset": (change("request.inputs.0.location.offset", -4), INVALID, ""),
    "past the end": (change("request.outputs.0.location.offset", 2**63 - 1), INVALID, ""),
    "padding past the end": (change("request.outputs.0.location.padding", 513), INVALID, ""),
    "short": (change("request.outputs.0.location.length", 255), INVALID, ""),
    "long": (change("request.outputs.0.location.length", 260), INVALID, ""),
    "overlap": (change("request.outputs.0.location.offset", 252), INVALID, ""),
    "dimensions": (change("request.inputs.0.dimensions.extents", [8, 8]), INVALID, ""),
    "rank": (change("request.inputs.0.dimensions.extents", [1] * 9999), INVALID, ""),
    "missing pool": (change("request.pools.0.pool.name", "nnburst-no-such"), INVALID, ""),
    "path as pool": (change("request.pools.0.pool.name", "../../tmp/nnburst"), INVALID, ""),
    "overstated pool": (change("request.pools.0.pool.size", 1 << 20), INVALID, ""),
    "huge pool": (change("request.pools.0.pool.size", 1 << 50), EXHAUSTED, ""),
    "many pools": (change("request.pools", [pb.RequestMemoryPool()] * 257), EXHAUSTED, ""),
    "token -2": (change("memory_identifier_tokens", [-2]), INVALID, "burst"),
    "a token too few": (change("memory_identifier_tokens", []), INVALID, "burst"),
    "a token too many": (change("memory_identifier_tokens", [0, 1]), INVALID, "burst"),
    "repeated hint": (hints(0x10001, 0x10001), INVALID, "config"),
    "many hints": (hints(*range(limits.HINTS + 1)), EXHAUSTED, "config"),
    "large hint": (hints(1, size=limits.HINT_BYTES + 1), EXHAUSTED, "config"),
    "malformed hint": (hints(-5), pb.NONE, "config"),
    "extension name": (prefixes(("No Dot", 1)), INVALID, "config"),
    "repeated prefix": (prefixes(("a.b", 1), ("a.c", 1)), INVALID, "config"),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_on_every_path(executors, memory, name):
    mutate, status, applies_to = MUTATIONS[name]
    valid = pb.Invocation(request=relu_request(memory), memory_identifier_tokens=[0])
    mutant = pb.Invocation.FromString(valid.SerializeToString())
    mutate(mutant)
    output = memory.array(64, np.float32, 256)
    for path, execute in executors.items():
        if applies_to in path:
            assert (path, execute(mutant)) == (path, status)
            output[...] = -1
            assert execute(valid) == pb.NONE
            assert output.tolist() == [0] * 33 + list(range(1, 32))


def test_token_names_one_pool_until_it_is_released(bare, relu_path, memory, driver):
    burst, _ = bare.configure(bare.prepare(relu_path))
    other = hal.Memory(512)

    def execute(pool):
        request = pb.BurstExecuteRequest(
            burst=burst, request=relu_request(pool), memory_identifier_tokens=[7]
        )
        return bare.burst.executeSynchronously(request).status.code

    def release(token):
        request = pb.ReleaseMemoryRequest(burst=burst, memory_identifier_token=token)
        return bare.burst.releaseMemoryResource(request).status.code

    assert [execute(memory), execute(other)] == [pb.NONE, INVALID]
    assert [release(token) for token in (-2, -1, 99, 7)] == [INVALID, pb.NONE, pb.NONE, pb.NONE]
    assert memory.name not in mapped_pools(driver.worker(relu_path.stem))
    assert [execute(memory), release(7), execute(other)] == [pb.NONE] * 3


def test_driver_enforces_one_in_flight_and_cancels(bare, puppet, memory):
    slow = puppet()
    burst, _ = bare.configure(bare.prepare(slow.path))
    memory.array(4, np.float32)[...] = HOLD
    request = relu_request(memory)
    request.inputs[0].location.length = request.outputs[0].location.length = 16
    request.outputs.add(has_no_value=True)
    message = pb.BurstExecuteRequest(
        burst=burst, request=request, memory_identifier_tokens=[0], sequence=1
    )
    first = bare.burst.executeSynchronously.future(message)
    with slow.held():
        assert bare.burst.executeSynchronously(message).status.code == pb.GENERAL_FAILURE
        assert bare.burst.cancel(pb.CancelRequest(burst=burst, sequence=1)).status.code == pb.NONE
        first.result()
    assert bare.burst.executeSynchronously(message).status.code == pb.MISSED_DEADLINE_TRANSIENT


def test_driver_below_level_8_lacks_the_config_methods(start_driver):
    with BareClient(start_driver("--feature-level=7").address) as bare:
        assert bare.device.getInterfaceVersion(bare.cpu).version == 3
        for method, request in [
            (bare.device.prepareModelWithConfig, pb.PrepareModelWithConfigRequest()),
            (bare.prepared_model.executeSynchronouslyWithConfig, pb.ExecuteWithConfigRequest()),
            (bare.burst.executeSynchronouslyWithConfig, pb.BurstExecuteWithConfigRequest()),
        ]:
            with pytest.raises(grpc.RpcError) as caught:
                method(request)
            assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize("fields", [{"preference": 3}, {"priority": -1}, {"deadline_ns": -2}])
def test_bad_preparation(bare, relu_path, fields):
    model = pb.Model(file=pb.ModelFile(path=bytes(relu_path)))
    request = pb.PrepareModelRequest(device=bare.cpu, id=1, model=model, **fields)
    assert bare.device.prepareModel(request).status.code == INVALID


def test_what_a_client_holds_ends_on_release_or_with_its_lease(driver, bare, relu_path):
    bare.prepared_model.release(bare.prepare(relu_path))
    assert not driver.model(relu_path.stem)
    with BareClient(driver.address, lease_ns=10**9) as brief:
        brief.configure(brief.prepare(relu_path))
        eventually(lambda: not driver.model(relu_path.stem))
        with pytest.raises(grpc.RpcError) as caught:
            brief.device.getType(brief.cpu)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_one_client_cannot_use_or_release_anothers_objects(driver, bare, relu_path, memory):
    prepared = bare.prepare(relu_path)
    burst, _ = bare.configure(prepared)
    fields = {"request": relu_request(memory), "memory_identifier_tokens": [0]}
    with BareClient(driver.address) as other:
        foreign_model, foreign_burst = other.reference(prepared.id), other.reference(burst.id)
        replies = [
            other.burst.executeSynchronously(pb.BurstExecuteRequest(burst=foreign_burst, **fields)),
            other.burst.releaseMemoryResource(pb.ReleaseMemoryRequest(burst=foreign_burst)),
            other.burst.cancel(pb.CancelRequest(burst=foreign_burst, sequence=9)),
            other.prepared_model.configureExecutionBurst(
                pb.ConfigureBurstRequest(prepared_model=foreign_model, id=9)
            ),
        ]
        assert [reply.status.code for reply in replies] == [INVALID] * 4
        other.burst.release(foreign_burst)
        other.prepared_model.release(foreign_model)
    reply = bare.burst.executeSynchronously(pb.BurstExecuteRequest(burst=burst, **fields))
    assert reply.output_sufficient_size


def test_channel_needs_its_ticket_and_takes_it_once(bare, relu_path):
    _, reply = bare.configure(bare.prepare(relu_path), channel=True)
    with closing(Caller.connect(reply.channel_socket, reply.channel_ticket, print, None)):
        for ticket in bytes(16), reply.channel_ticket:
            with pytest.raises(Error, match="did not accept"):
                Caller.connect(reply.channel_socket, ticket, print, None)
