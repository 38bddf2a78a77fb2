"""`nnburst status` and `nnburst stop`. Neither starts a driver."""

import argparse
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from nnburst_shared.address import socket_path
from nnburst_shared.clock import deadline_after
from nnburst_shared.errors import DeadObjectError, DeviceUnavailableError, MissedDeadlineError
from nnburst_shared.proto import hal_pb2 as pb

from ..hal._connection import no_driver
from ..hal._rpc import Rpc
from ..hal._session import Session
from .table import print_table, printable

_ANSWER_SECONDS = 5
_COLUMNS = (
    "name",
    "state",
    "device",
    "worker_pid",
    "bursts",
    "executions",
    "mean_batch",
    "restarts",
    "reason",
)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def read_status(path: str) -> dict[str, Any]:
    with _reaching(path) as deadline, closing(Rpc(path)) as rpc:
        reply = rpc.call(lambda s: s.driver.getDriverStatus, pb.Empty(), deadline)
    return {
        **_fields(reply),
        "address": f"unix:{path}",
        "devices": [
            {
                "name": device.name,
                "type": pb.DeviceType.Name(device.type),
                "capabilities": json.loads(device.capabilities_json),
            }
            for device in reply.devices
        ],
        "models": [
            {
                **_fields(model),
                "worker_pid": model.worker_pid or None,
                "placement": dict(model.placement),
                "batch_sizes": dict(sorted(model.batch_sizes.items())),
            }
            for model in reply.models
        ],
    }


def status(arguments: argparse.Namespace) -> None:
    found = read_status(socket_path(arguments.address))
    if arguments.json:
        print(json.dumps(found, indent=2), flush=True)
        return
    print(f"nnburst {found['version']}, pid {found['pid']}, at {printable(found['address'])}")
    print(
        f"feature level {found['feature_level']}, polling {'on' if found['polling'] else 'off'}, "
        f"clients: {found['clients']}\n"
    )
    devices = [(d["name"], d["type"], _spelled(d["capabilities"])) for d in found["devices"]]
    print_table([("DEVICE", "TYPE", "CAPABILITIES"), *devices])
    print()
    for model in found["models"]:
        sizes = model["batch_sizes"]
        requests = sum(size * count for size, count in sizes.items())
        model["mean_batch"] = f"{requests / sum(sizes.values()):.1f}" if sizes else None
    rows = [["-" if m[c] is None else m[c] for c in _COLUMNS] for m in found["models"]]
    print_table([[column.upper() for column in _COLUMNS], *rows] if rows else [["no models"]])


def stop(arguments: argparse.Namespace) -> None:
    path = socket_path(arguments.address)
    with _reaching(path) as deadline, closing(Session(path, deadline)) as session:
        session.rpc.call(lambda s: s.driver.stop, pb.Empty(), deadline)
        session.rpc.close()
        session.lifeline.is_cut(wait_seconds=None)


@contextmanager
def _reaching(path: str) -> Iterator[int | None]:
    try:
        yield deadline_after(_ANSWER_SECONDS)
    except DeadObjectError:
        raise no_driver(path) from None
    except MissedDeadlineError:
        raise DeviceUnavailableError(
            f"the driver at {path!r} did not answer in {_ANSWER_SECONDS} s; is it suspended?"
        ) from None


def _spelled(capabilities: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}: {' '.join(value) if isinstance(value, list) else value}"
        for name, value in capabilities.items()
    )


def _fields(message: pb.DriverStatus | pb.ModelStatus) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
