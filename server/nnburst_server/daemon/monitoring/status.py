"""What `nnburst status` shows."""

import json
import os

from nnburst_shared import __version__
from nnburst_shared.contract import wire
from nnburst_shared.proto import hal_pb2 as pb

from ..catalogue.loaded_model import LoadedModel
from ..driver import Driver


def describe(driver: Driver) -> pb.DriverStatus:
    devices = driver.devices.usable()
    driver.workers.refresh_reports()
    with driver.models.changed:
        rows = [_describe_model(model, name) for name, model in driver.models.named()]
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
        models=rows,
        log=os.fsencode(driver.log_path),
        listen=driver.listen_address,
        metrics=driver.metrics_address,
    )


def _describe_model(model: LoadedModel, name: str) -> pb.ModelStatus:
    counters = model.counters
    return pb.ModelStatus(
        name=wire.encode_text(name),
        state=model.shown_state,
        reason=wire.encode_text(str(model.error or "")),
        device=model.key.device.name,
        worker_pid=model.worker.pid if model.worker else 0,
        executions=counters.executions,
        errors=counters.errors,
        shared_memory_bytes=model.shared_memory_bytes,
        restarts=model.restarts,
        bursts=model.bursts,
        streams=counters.streams,
        state_bytes=counters.state_bytes,
        bytes_imported=counters.bytes_imported,
        bytes_copied=counters.bytes_copied,
        batch_sizes=counters.batch_sizes,
        placement=counters.placement,
        intermediate_bytes=counters.intermediate_bytes,
        planned_bytes=counters.planned_bytes,
        unbatched_reason=wire.encode_text(counters.unbatched_reason),
    )
