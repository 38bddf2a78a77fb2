"""Words for the calls that a worker was running when it died. No I/O."""

from collections.abc import Sequence

from nnburst_shared.contract.types import Interface

from ...control.running_calls import RunningCall

_MOST_LISTED = 4


def describe_calls(calls: Sequence[RunningCall], interface: Interface | None) -> str:
    """For the end of a sentence. Without an interface it leaves out the inputs."""
    described = [_describe(call, interface) for call in calls[:_MOST_LISTED]]
    if len(calls) > _MOST_LISTED:
        described.append(f"{len(calls) - _MOST_LISTED} more")
    return f"; it was running {' and '.join(described)}" if calls else ""


def _describe(call: RunningCall, interface: Interface | None) -> str:
    caller = f"client {call.client} (pid {call.pid})" if call.client else "the inference protocol"
    inputs = ", ".join(
        f"{spec.name!r} {call.shapes[position]}"
        for position, spec in enumerate(interface.inputs if interface else ())
        if position in call.shapes
    )
    return f"a call of {caller}{f' with {inputs}' if inputs else ''}"
