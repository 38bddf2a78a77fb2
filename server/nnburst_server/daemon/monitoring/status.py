"""What `nnburst status` shows."""

import json
import os
import sys
from time import monotonic

from nnburst_shared import __version__
from nnburst_shared.contract import wire
from nnburst_shared.proto import hal_pb2 as pb

from ...control.running_calls import Activity
from ...statistics.latencies import quantile
from ..catalogue.model_states import LOADING
from ..catalogue.versions import describe_options
from ..driver import Driver
from ..supervision.process_memory import proportional_bytes
from .activity import activities
from .rows import Row, rows


def describe(driver: Driver) -> pb.DriverStatus:
    devices = driver.devices.usable()
    driver.workers.refresh_reports()
    with driver.models.changed:
        models = list(map(_describe_model, shown := rows(driver)))
    for model, activity in zip(models, activities(shown), strict=True):
        model.MergeFrom(_describe_activity(activity))
    memory = {pid: proportional_bytes(pid) for pid in {model.worker_pid for model in models}}
    on_gpus = driver.models.gpu_budget.survey()
    for model, row in zip(models, shown, strict=True):
        model.memory_bytes = memory[model.worker_pid]
        model.gpu_memory_bytes = on_gpus.model_bytes(row.model)
    return pb.DriverStatus(
        pid=os.getpid(),
        version=__version__,
        environment=os.fsencode(sys.prefix),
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
        log=os.fsencode(driver.logs.path),
        listen=driver.listen_address,
        http=driver.http_address,
        metrics=driver.metrics_address,
    )


def describe_building(driver: Driver, identities: set[bytes]) -> pb.BuildingReply:
    with driver.models.changed:
        for model in reversed(driver.models.loaded.values()):
            source = model.object_source
            if source and source.identity in identities and model.life.state is LOADING:
                output = model.worker.output.latest_line if model.worker else ""
                return pb.BuildingReply(seconds=monotonic() - model.loading_since, output=output)
    return pb.BuildingReply()


def _describe_activity(activity: Activity) -> pb.ModelStatus:
    running = [pb.RunningCall(method=name, seconds=age) for name, age in activity.running]
    return pb.ModelStatus(running=running, waiting=activity.waiting)


def _describe_model(row: Row) -> pb.ModelStatus:
    name, model, counters, restarts, version, _ = row
    pids = {hold.client.pid for hold in model.holds if hold.client and hold.name in ("", name)}
    return pb.ModelStatus(
        name=wire.encode_text(name),
        state=model.shown_state,
        reason=wire.encode_text(str(model.remark or model.error or "")),
        device=wire.encode_text(model.device),
        asleep=counters.is_asleep,
        sleeps=counters.sleeps,
        wakes=counters.wakes,
        eager_reason=wire.encode_text(counters.eager_reason),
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
