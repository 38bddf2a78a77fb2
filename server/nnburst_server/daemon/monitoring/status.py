"""What `nnburst status` shows."""

import json
import os

from nnburst_shared import __version__
from nnburst_shared.contract import wire
from nnburst_shared.proto import hal_pb2 as pb

from ...statistics.latencies import quantile
from ..catalogue.versions import describe_options
from ..driver import Driver
from ..supervision.process_memory import proportional_bytes
from .rows import Row, rows


def describe(driver: Driver) -> pb.DriverStatus:
    devices = driver.devices.usable()
    driver.workers.refresh_reports()
    with driver.models.changed:
        models = list(map(_describe_model, rows(driver)))
    memory = {pid: proportional_bytes(pid) for pid in {model.worker_pid for model in models}}
    for model in models:
        model.memory_bytes = memory[model.worker_pid]
    return pb.DriverStatus(
        pid=os.getpid(),
        version=__version__,
        feature_level=driver.feature_level,
        polling=driver.workers.first_started.result().polling,
        clients=len(driver.sessions),
        devices=[
            pb.DeviceStatus(
                name=device.name,
                type=pb.DeviceType.ValueType(device.type),
                capabilities_json=json.dumps(capabilities),
            )
            for device, capabilities in devices
        ],
        models=models,
        log=os.fsencode(driver.log_path),
        listen=driver.listen_address,
        http=driver.http_address,
        metrics=driver.metrics_address,
    )


def _describe_model(row: Row) -> pb.ModelStatus:
    name, model, counters, restarts, version, _ = row
    pids = {hold.client.pid for hold in model.holds if hold.client and hold.name in ("", name)}
    return pb.ModelStatus(
        name=wire.encode_text(name),
        state=model.shown_state,
        reason=wire.encode_text(str(model.remark or model.error or "")),
        device=model.key.device.name,
        worker_pid=model.worker.pid if model.worker else 0,
        executions=counters.executions,
        errors=counters.errors,
        shared_memory_bytes=model.shared_memory_bytes,
        restarts=restarts,
        bursts=model.bursts,
        streams=counters.states,
        state_bytes=counters.state_bytes,
        bytes_imported=counters.bytes_imported,
        bytes_copied=counters.bytes_copied,
        batch_sizes=counters.batch_sizes,
        placement=counters.placement,
        intermediate_bytes=counters.intermediate_bytes,
        planned_bytes=counters.planned_bytes,
        unbatched_reason=wire.encode_text(counters.unbatched_reason),
        ran_alone={wire.encode_text(why): count for why, count in counters.ran_alone.items()},
        version=version,
        options_json=json.dumps(describe_options(model.key, model.source)),
        client_pids=sorted(pids - {0}),
        queue_p50_seconds=quantile(counters.queue_latencies, 0.5),
        queue_p99_seconds=quantile(counters.queue_latencies, 0.99),
        compute_p50_seconds=quantile(counters.compute_latencies, 0.5),
        compute_p99_seconds=quantile(counters.compute_latencies, 0.99),
    )
