"""A model's configuration and statistics, in the protocol's messages. No I/O."""

import time
from collections.abc import Mapping

from nnburst_shared.contract import strict_json
from nnburst_shared.contract.types import UNKNOWN, DeviceType, Interface, TensorSpec

from ....statistics.counters import Counters
from ...catalogue.versions import ModelKey
from . import open_inference_pb2 as pb
from .messages import datatype
from .runner import IDLE_SECONDS

PLATFORM = "nnburst"


def configuration(
    name: str, interface: Interface, key: ModelKey, options: Mapping[str, object]
) -> pb.ModelConfig:
    outputs = [spec for spec in interface.outputs if not spec.optional]
    needed = [*(spec for spec in interface.inputs if not spec.optional), *outputs]
    batches = key.options.max_batch > 1
    # The protocol can state a batch only if it is every tensor's first extent.
    hides_rows = batches and all(spec.shape and spec.shape[0] == UNKNOWN for spec in needed)
    config = pb.ModelConfig(
        name=name,
        platform=PLATFORM,
        backend=PLATFORM,
        max_batch_size=key.options.max_batch if hides_rows else 0,
    )

    def extents(spec: TensorSpec) -> tuple[int, ...]:
        return (UNKNOWN,) if spec.shape is None else spec.shape[hides_rows:]

    for spec in interface.inputs:
        if not spec.optional:
            config.input.add(name=spec.name, data_type=_data_type(spec), dims=extents(spec))
    for spec in outputs:
        config.output.add(name=spec.name, data_type=_data_type(spec), dims=extents(spec))
    kind = "KIND_GPU" if key.device.type == DeviceType.GPU else "KIND_CPU"
    config.instance_group.add(name=name, count=1, kind=kind)
    if interface.is_stateful:
        config.sequence_batching.max_sequence_idle_microseconds = int(IDLE_SECONDS * 1e6)
    elif batches:
        config.dynamic_batching.SetInParent()
    for keyword, value in options.items():
        config.parameters[keyword].string_value = strict_json.dumps(value)
    return config


def statistics(name: str, version: int, counters: Counters) -> pb.ModelStatistics:
    count, sizes = counters.executions, counters.batch_sizes or {1: counters.executions}
    called_at = counters.called_at and counters.called_at + time.time() - time.monotonic()

    def duration(count: int, seconds: float = 0.0) -> pb.StatisticDuration:
        return pb.StatisticDuration(count=count, ns=round(seconds * 1e9))

    return pb.ModelStatistics(
        name=name,
        version=str(version),
        last_inference=round(called_at * 1000),
        inference_count=count,
        execution_count=sum(sizes.values()),
        inference_stats=pb.ModelStatistics.Requests(
            success=duration(count, counters.queue_seconds + counters.compute_seconds),
            fail=duration(counters.errors),
            queue=duration(count, counters.queue_seconds),
            compute_input=duration(count),
            compute_infer=duration(count, counters.compute_seconds),
            compute_output=duration(count),
        ),
        batch_stats=[
            pb.ModelStatistics.Batches(batch_size=size, compute_infer=duration(runs))
            for size, runs in sorted(sizes.items())
            if runs
        ],
    )


def _data_type(spec: TensorSpec) -> str:
    name = f"TYPE_{datatype(spec).replace('BYTES', 'STRING')}"
    return name if name in pb.DataType.keys() else "TYPE_INVALID"  # noqa: SIM118 (no dict)
