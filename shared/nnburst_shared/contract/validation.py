"""The HAL's rules for requests and hints. No I/O."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from . import limits, shapes
from .elements import byte_size, name_of
from .errors import InvalidArgumentError, past_limit
from .types import (
    NO_TOKEN,
    Argument,
    ExtensionPrefix,
    Hint,
    Interface,
    Invocation,
    Pool,
    Shape,
    TensorSpec,
)

_EXTENSION_NAME = re.compile(r"[a-z0-9_]*\.[a-z0-9._]*")
_POOL_NAME = re.compile(r"/?(?!\.\.?\Z)[^/\0]{1,255}")


class CheckedArgument(NamedTuple):
    spec: TensorSpec
    argument: Argument
    shape: Shape | None
    """Fully known, or None. Only an output's can be None."""


class CheckedRequest(NamedTuple):
    """The arguments that have a value."""

    inputs: list[CheckedArgument]
    outputs: list[CheckedArgument]


def check_invocation(interface: Interface, invocation: Invocation) -> CheckedRequest:
    _check_pools(invocation.pools, invocation.tokens)
    check_hints(invocation.config.hints, invocation.config.extension_name_to_prefix)
    request = CheckedRequest(
        _check_arguments("input", interface.inputs, invocation.inputs, invocation),
        _check_arguments("output", interface.outputs, invocation.outputs, invocation),
    )
    if not request.outputs and not any(spec.optional for spec in interface.outputs):
        raise InvalidArgumentError("the request asks for no output")
    _check_overlap(request, invocation)
    return request


def reshape(interface: Interface, invocation: Invocation, given: Sequence[Shape]) -> Invocation:
    """The invocation with these shapes for its inputs that have values. It is still unchecked."""
    if not invocation.reshapable_inputs:
        raise InvalidArgumentError("the request was not made with reshapable_inputs")
    inputs = list(invocation.inputs)
    present = [(at, argument) for at, argument in enumerate(inputs) if argument]
    if len(given) != len(present):
        raise InvalidArgumentError(f"expected {len(present)} shapes, got {len(given)}")
    for (at, argument), shape in zip(present, given, strict=True):
        spec, room = interface.inputs[at], argument.length + argument.padding
        shapes.merge("input", spec, shape)
        length = room if spec.dtype.hasobject else byte_size(spec.dtype, shape)
        if length > room:
            raise InvalidArgumentError(
                f"input {spec.name!r} of shape {shape} takes {length} bytes, and has {room}"
            )
        inputs[at] = argument._replace(length=length, dimensions=shape, padding=room - length)
    return invocation._replace(inputs=tuple(inputs))


def check_feature_level(needed: int, offered: int) -> None:
    if needed > offered:
        raise InvalidArgumentError(
            f"the graph has operations of feature level {needed}, and the level is {offered}; "
            "getSupportedOperations tells which"
        )


def check_token(token: int) -> None:
    if token < NO_TOKEN:
        raise InvalidArgumentError(f"a memory token is -1 or more, not {token}")


def check_pool(pool: Pool) -> None:
    if not _POOL_NAME.fullmatch(pool.name):
        raise InvalidArgumentError(f"{pool.name[:300]!r} is no name of a shared-memory object")
    if pool.size <= 0:
        raise InvalidArgumentError(f"pool {pool.name!r} has size {pool.size}; it must be positive")
    if pool.size > limits.MEMORY_BYTES_PER_CLIENT:
        raise past_limit("bytes in a pool", pool.size, limits.MEMORY_BYTES_PER_CLIENT)


def check_hints(hints: Sequence[Hint], extensions: Sequence[ExtensionPrefix]) -> None:
    if (count := max(len(hints), len(extensions))) > limits.HINTS:
        raise past_limit("hints or extension prefixes", count, limits.HINTS)
    if (size := sum(len(hint.value) for hint in hints)) > limits.HINT_BYTES:
        raise past_limit("bytes of hints", size, limits.HINT_BYTES)
    _check_distinct("hint token", [hint.token for hint in hints])
    _check_distinct("extension name", [extension.name for extension in extensions])
    _check_distinct("extension prefix", [extension.prefix for extension in extensions])
    for name, prefix in extensions:
        if not _EXTENSION_NAME.fullmatch(name) or not 0 <= prefix < 1 << 15:
            raise InvalidArgumentError(
                f"extension {name!r} with prefix {prefix}: a name uses [a-z0-9._] and has a dot, "
                "and a prefix has 15 bits"
            )


def _check_distinct(what: str, values: Sequence[object]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise InvalidArgumentError(f"{what} {value!r} is given twice")
        seen.add(value)


def _check_pools(pools: Sequence[Pool], tokens: Sequence[int]) -> None:
    if len(pools) > limits.POOLS_PER_REQUEST:
        raise past_limit("pools in a request", len(pools), limits.POOLS_PER_REQUEST)
    if len(tokens) != len(pools):
        raise InvalidArgumentError(
            f"expected one memory token for each of {len(pools)} pools, got {len(tokens)}"
        )
    for pool, token in zip(pools, tokens, strict=True):
        check_pool(pool)
        check_token(token)


def _check_arguments(
    role: str,
    specs: Sequence[TensorSpec],
    arguments: Sequence[Argument | None],
    invocation: Invocation,
) -> list[CheckedArgument]:
    if len(arguments) != len(specs):
        raise InvalidArgumentError(f"expected {len(specs)} {role}s, got {len(arguments)}")
    checked = []
    for spec, argument in zip(specs, arguments, strict=True):
        label = f"{role} {spec.name!r}"
        if argument is None:
            if role == "input" and not spec.optional:
                raise InvalidArgumentError(f"{label} needs a value")
            continue
        _check_location(label, argument, invocation.pools)
        shape = shapes.merge(role, spec, argument.dimensions)
        is_guess = role == "output" and spec.is_shape_a_hint and argument.dimensions is None
        if is_guess and argument.length > byte_size(spec.dtype, shape or ()):
            shape = None  # The caller has left room for more than the model declares.
        if shape is not None and shapes.is_known(shape):
            if role == "input" or not invocation.growable_outputs:
                _check_length(label, spec, shape, argument.length)
        elif role == "input":
            raise InvalidArgumentError(
                f"{label} has shape {shapes.describe(spec)}; give its open dimensions"
            )
        elif argument.length == 0:
            raise InvalidArgumentError(f"{label} has an open shape, and needs at least one byte")
        else:
            shape = None
        checked.append(CheckedArgument(spec, argument, shape))
    return checked


def _check_location(label: str, argument: Argument, pools: Sequence[Pool]) -> None:
    index, offset, length, _, padding = argument
    if not 0 <= index < len(pools):
        raise InvalidArgumentError(f"{label} is in pool {index}, but there are {len(pools)} pools")
    if min(offset, length, padding) < 0 or offset + length + padding > pools[index].size:
        raise InvalidArgumentError(
            f"{label} (offset {offset}, length {length}, padding {padding}) does not lie within "
            f"its pool of {pools[index].size} bytes"
        )


def _check_length(label: str, spec: TensorSpec, shape: Shape, length: int) -> None:
    size = byte_size(spec.dtype, shape)
    # The HAL gives an empty tensor one byte.
    fits = length >= size if spec.dtype.hasobject else length in (size, size or 1)
    if not fits:
        raise InvalidArgumentError(
            f"{label} is {name_of(spec.dtype)} of shape {shape}, which takes {size} bytes; "
            f"got {length}"
        )


def _check_overlap(request: CheckedRequest, invocation: Invocation) -> None:
    # By name, since a request may list one pool twice.
    names = [pool.name.lstrip("/") for pool in invocation.pools]
    sides = (False, invocation.reshapable_inputs, request.inputs), (True, False, request.outputs)
    regions = sorted(
        (names[a.pool_index], a.offset, a.offset + length, writes, spec.name)
        for writes, uses_padding, arguments in sides
        for spec, a, _ in arguments
        if (length := a.length + a.padding * uses_padding)
    )
    furthest: dict[tuple[str, bool], tuple[int, str]] = {}
    for pool, start, end, writes, name in regions:
        for other_writes in (True, False) if writes else (True,):
            other_end, other = furthest.get((pool, other_writes), (0, ""))
            if other_end > start:
                raise InvalidArgumentError(
                    f"{name!r} overlaps {other!r}; an output needs a region of its own"
                )
        furthest[pool, writes] = max(furthest.get((pool, writes), (0, "")), (end, name))
