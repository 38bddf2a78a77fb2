"""The model mutations of Android's conformance suite."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnburst import hal
from nnburst.cli.conformance import vectors
from nnburst.hal import Lifetime, OperandType, OperationType
from nnburst_server.backends.hal_graph.families import LOWERINGS
from nnburst_server.contexts.operators import OPERATORS
from nnburst_shared.contract.errors import Error, InvalidArgumentError, ResourceExhaustedError
from nnburst_shared.graph import wire
from nnburst_shared.graph.operations import SIGNATURES
from nnburst_shared.graph.types import CONSTANT_LIFETIMES, QUANTISED_TYPES, TENSOR_TYPES
from nnburst_shared.graph.validation import check_model
from tests.support import graphs
from tests.support.needs import need

WRITTEN = Lifetime.TEMPORARY_VARIABLE, Lifetime.SUBGRAPH_OUTPUT


def quantised_network():
    b = hal.ModelBuilder()
    x = b.input("x", (1, 4, 4, 2), "uint8", scale=0.5, zero_point=3)
    weights = b.constant(np.ones((2, 1, 1, 2)), "int8", scale=[0.5, 0.25])
    return b.build(b.softmax(b.relu(b.conv_2d(x, weights, [0, 0], scheme=1))))


def with_main(model, **changes):
    return replace(model, main=model.main._replace(**changes))


def changed(items, position, item):
    return [*items[:position], item, *items[position + 1 :]]


def operand_changes(operand):
    yield from ({"type": kind} for kind in (-1, 16, 0xFFFF, 0x10000))
    yield from ({"lifetime": lifetime} for lifetime in (-1, 7))
    if operand.type not in TENSOR_TYPES:
        yield {"dimensions": (1,)}
    has_scale = operand.type in QUANTISED_TYPES and not operand.channel_scales
    yield {"scale": 0.0 if has_scale else -1.0 if operand.type == OperandType.TENSOR_INT32 else 1.0}
    yield from ({"zero_point": value} for value in (-129, 1 << 16))
    if "ASYMM" not in OperandType(operand.type).name:
        yield {"zero_point": 1}
    if operand.lifetime in WRITTEN:
        yield {"lifetime": Lifetime.CONSTANT_COPY}
        yield {"lifetime": WRITTEN[operand.lifetime == WRITTEN[0]]}
    elif operand.lifetime != Lifetime.SUBGRAPH:
        for lifetime in {*WRITTEN, Lifetime.SUBGRAPH_INPUT} - {operand.lifetime}:
            yield {"lifetime": lifetime, "location": hal.Location()}
    if operand.lifetime in CONSTANT_LIFETIMES:
        for field in "pool_index", "offset", "length", "padding":
            yield {"location": operand.location._replace(**{field: 1 << 30})}


def mutations(model):
    operands, operations, *_ = model.main
    count = len(operands)
    for at, operand in enumerate(operands):
        for change in operand_changes(operand):
            yield with_main(model, operands=changed(operands, at, operand._replace(**change)))
    yield with_main(model, operands=operands[:-1])
    yield with_main(model, operands=[*operands, hal.tensor((1,))])
    spare = [*operands, hal.Operand(OperandType.UINT32, lifetime=Lifetime.NO_VALUE)]
    for at, operation in enumerate(operations):
        inputs, outputs = list(operation.inputs), list(operation.outputs)
        for change in (
            *({"type": kind} for kind in (-1, 106, 0x10000)),
            *(
                {"inputs": changed(inputs, n, bad)}
                for n in range(len(inputs))
                for bad in (-1, count + 1)
            ),
            *({"outputs": changed(outputs, n, count + 1)} for n in range(len(outputs))),
            *({"inputs": changed(inputs, n, count)} for n in range(len(inputs))),
            {"inputs": changed(inputs, 0, outputs[0])},
            {"inputs": []},
            {"inputs": [*inputs, count]},
            {"outputs": outputs[:-1]},
            {"outputs": [*outputs, count]},
        ):
            mutated = changed(operations, at, operation._replace(**change))
            yield with_main(model, operands=spare, operations=mutated)
        yield with_main(model, operations=[*operations[:at], *operations[at + 1 :]])
        yield with_main(model, operations=[*operations, operation])
        if at and set(inputs) & set(operations[at - 1].outputs):
            swapped = [*operations[: at - 1], operation, operations[at - 1], *operations[at + 1 :]]
            yield with_main(model, operations=swapped)
    for role in "input_indexes", "output_indexes":
        indexes = list(getattr(model.main, role))
        for bad in indexes[1:], [*indexes, indexes[0]], [*indexes, count]:
            yield with_main(model, **{role: bad})


def assert_all_refused(model):
    check_model(model)
    for mutated in mutations(model):
        with pytest.raises(InvalidArgumentError, match=r"^(operand|operation) -?\d+"):
            check_model(mutated)


@pytest.mark.parametrize("make", [quantised_network, graphs.counting_to, lambda: graphs.chain(3)])
def test_every_mutation_is_refused_by_name(make):
    assert_all_refused(make())


def test_the_same_for_a_vector_of_every_operation():
    need(graphs.vector_files(), "the conformance vectors")
    left = {kind.name for kind in OperationType}
    for line in graphs.vector_lines():
        if len(line) < 30_000 and left & {o["type"] for o in json.loads(line)["operations"]}:
            case = vectors.parse("", line)
            if not case.expects_failure and not case.pool_values:
                assert_all_refused(hal.Model(case.main, case.referenced, case.inline_values))
                left -= case.operations
    assert not left


def test_every_operation_has_a_signature_and_one_implementation():
    names = [*LOWERINGS, *OPERATORS, "IF", "WHILE"]
    assert sorted(OperationType[name] for name in names) == sorted(SIGNATURES) == list(range(106))


def test_an_unsuited_type_names_the_input():
    model = graphs.adding(1)
    operands = changed(model.main.operands, 1, model.main.operands[1]._replace(type=4))
    expected = r"operation 0 \(ADD\): input 1 \(b\) must be TENSOR_FLOAT32, not TENSOR_INT32"
    with pytest.raises(InvalidArgumentError, match=expected):
        check_model(with_main(model, operands=operands))


def test_subgraphs_form_no_cycle_and_are_all_used():
    model = graphs.counting_to()
    with pytest.raises(InvalidArgumentError, match="cycle"):
        check_model(replace(model, referenced=[model.referenced[0], model.main]))
    with pytest.raises(InvalidArgumentError, match="subgraph 2: no operand refers"):
        check_model(replace(model, referenced=[*model.referenced, model.referenced[0]]))
    with pytest.raises(InvalidArgumentError, match=r"\(WHILE\): its condition .* differ in type"):
        check_model(replace(model, referenced=model.referenced[::-1]))


def test_nesting_is_limited():
    inner = graphs.adding(1)
    with pytest.raises(ResourceExhaustedError, match="nested subgraphs"):
        for _ in range(40):
            b = hal.ModelBuilder()
            inner = b.build(b.if_([True], inner, graphs.adding(0), [b.input("x", (4,))]))


@given(st.data())
def test_a_damaged_graph_file_is_valid_or_refused(data):
    content = bytearray(
        wire.pack(
            wire.encode(data.draw(st.sampled_from([quantised_network, graphs.counting_to]))())
        )
    )
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(8, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        model = wire.unpack(bytes(content))
        checked = check_model(model)
    except Error as error:
        assert isinstance(error, InvalidArgumentError | ResourceExhaustedError)
    else:
        assert len(checked) == 1 + len(model.referenced)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.add(x), r"ADD takes \(a, b, act\)"),
        (lambda b, x: b.add(x, x, activation=1), r"got 2 values and \['activation'\]"),
        (lambda b, x: b.add(x, hal.ModelBuilder().input("y")), "no value of this builder"),
        (lambda b, x: b.reshape(x, [1.5]), "TENSOR_INT32 cannot hold"),
        (lambda b, x: b.quantize(x), "QUANTIZE needs `out`"),
        (lambda b, x: b.input("y", (1,), "complex64"), "no tensors of complex64"),
        (lambda b, x: b.build(b.conv_2d(x, [[[[1]]]], [0])), "x must have rank 4"),
    ],
)
def test_the_builder_says_what_is_wrong(build, message):
    b = hal.ModelBuilder()
    with pytest.raises(InvalidArgumentError, match=message):
        build(b, b.input("x", (4,)))
