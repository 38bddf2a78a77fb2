"""`nnburst status` and `nnburst stop`. Neither starts a driver."""

import argparse
import copy
import json
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any

from nnburst_shared.contract import strict_json
from nnburst_shared.contract.errors import (
    DeadObjectError,
    DeviceUnavailableError,
    Error,
    InvalidArgumentError,
    MissedDeadlineError,
)
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system import driver_folders
from nnburst_shared.system.address import running_drivers, socket_path
from nnburst_shared.system.clock import deadline_after
from nnburst_shared.system.lockfile import LockFile

from ..hal._connection import no_driver
from ..hal._rpc import Rpc
from ..hal._session import ClientSession
from .table import print_table, printable

_ANSWER_SECONDS, _GREETING_SECONDS = 5, 2
_WATCH_SECONDS = 1.0
_MOST_PIDS, _MOST_METHODS = 8, 3
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_COLUMNS = (
    "name",
    "state",
    "device",
    "worker_pid",
    "version",
    "memory",
    "gpu_memory",
    "sleeps/wakes",
    "clients",
    "running",
    "waiting",
    "bursts",
    "executions",
    "per_second",
    "errors",
    "queue_p50/p99",
    "compute_p50/p99",
    "mean_batch",
    "state_bytes",
    "restarts",
    "options",
    "reason",
)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--all", action="store_true", help="show every driver of this user")
    parser.add_argument("--watch", action="store_true", help="show it anew every second")


def read_status(path: str) -> dict[str, Any]:
    with _reaching(path) as deadline, closing(Rpc(path)) as rpc:
        reply = rpc.call("IDriver/getDriverStatus", pb.Empty(), pb.DriverStatus, deadline)
    return {
        **_fields(reply),
        "log": os.fsdecode(reply.log) or None,
        "environment": os.fsdecode(reply.environment) or None,
        "listen": reply.listen or None,
        "http": reply.http or None,
        "metrics": reply.metrics or None,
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
                "version": model.version or None,
                "options": json.loads(model.options_json or "{}"),
                "client_pids": list(model.client_pids),
                "running": [
                    {"method": c.method or None, "seconds": c.seconds} for c in model.running
                ],
                "placement": dict(model.placement),
                "batch_sizes": dict(sorted(model.batch_sizes.items())),
                "ran_alone": dict(Counter(dict(model.ran_alone)).most_common()),
            }
            for model in reply.models
        ],
    }


def status(arguments: argparse.Namespace) -> None:
    if arguments.all and arguments.address:
        raise InvalidArgumentError("--all shows every driver; leave out either it or --address")
    path = "" if arguments.all else socket_path(arguments.address)

    def read() -> list[dict[str, Any]]:
        return _read_all() if arguments.all else [read_status(path)]

    drivers = read()
    while True:
        if arguments.watch and sys.stdout.isatty() and not arguments.json:
            print(_CLEAR_SCREEN, end="")
        if arguments.json:
            found = {"drivers": drivers} if arguments.all else drivers[0]
            print(strict_json.dumps(found, indent=None if arguments.watch else 2), flush=True)
        else:
            _show_all(copy.deepcopy(drivers))
        if not arguments.watch:
            return
        counts = {(m["name"], m["worker_pid"]): m["executions"] for m in _models(drivers)}
        began = time.monotonic()
        time.sleep(_WATCH_SECONDS)
        for model in _models(drivers := read()):
            calls = model["executions"] - counts.get(
                (model["name"], model["worker_pid"]), model["executions"]
            )
            model["per_second"] = round(calls / (time.monotonic() - began))


def _models(drivers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [model for driver in drivers for model in driver.get("models", ())]


def _read_all() -> list[dict[str, Any]]:
    """A driver that does not answer has only its `address` and an `error`."""

    def read(private: str, path: str) -> dict[str, Any]:
        found: dict[str, Any] = {"address": f"unix:{path}"}
        try:
            # A status may take seconds. Any driver refuses this at once, unless it is stuck.
            with closing(Rpc(private)) as rpc, suppress(InvalidArgumentError):
                request = pb.OpenSessionRequest(lease_ns=-2)
                rpc.call(
                    "IDriver/openSession",
                    request,
                    pb.OpenSessionReply,
                    deadline_after(_GREETING_SECONDS),
                )
            return read_status(private) | found
        except DeadObjectError:
            return {}
        except MissedDeadlineError:
            return found | {
                "error": f"it did not answer in {_GREETING_SECONDS} s; is it suspended?"
            }
        except Error as error:
            return found | {"error": str(error)}

    drivers = running_drivers()
    with ThreadPoolExecutor(max(1, len(drivers))) as threads:
        answers = filter(None, threads.map(read, drivers, drivers.values()))
        return sorted(answers, key=lambda driver: driver["address"])


def _show_all(drivers: list[dict[str, Any]]) -> None:
    if not drivers:
        print("no drivers", flush=True)
    for place, driver in enumerate(drivers):
        print("\n" * bool(place), end="")
        if "error" in driver:
            print(printable(f"nnburst at {driver['address']}: {driver['error']}"), flush=True)
        else:
            _show(driver)


def _show(found: dict[str, Any]) -> None:
    print(f"nnburst {found['version']}, pid {found['pid']}, at {printable(found['address'])}")
    print(
        f"feature level {found['feature_level']}, polling {'on' if found['polling'] else 'off'}, "
        f"clients: {found['clients']}"
    )
    for name in "environment", "log", "listen", "http", "metrics":
        if found[name]:
            print(f"{name}: {printable(found[name])}")
    print()
    devices = [(d["name"], d["type"], _spelled(d["capabilities"])) for d in found["devices"]]
    print_table([("DEVICE", "TYPE", "CAPABILITIES"), *devices])
    print()
    for model in found["models"]:
        sizes = model["batch_sizes"]
        requests = sum(size * count for size, count in sizes.items())
        model["mean_batch"] = f"{requests / sum(sizes.values()):.1f}" if sizes else None
        model["memory"] = f"{model['memory_bytes'] / 1e6:.0f} MB" if model["memory_bytes"] else None
        if any(other["gpu_memory_bytes"] or other["sleeps"] for other in found["models"]):
            model["gpu_memory"] = f"{model['gpu_memory_bytes'] / 1e6:.0f} MB"
            model["sleeps/wakes"] = f"{model['sleeps']}/{model['wakes']}"
        model["state"] = "asleep" if model["asleep"] else model["state"]
        model["clients"] = _listed(model["client_pids"], _MOST_PIDS)
        model["running"] = _summed_up(model["running"])
        model["options"] = (
            " ".join(f"{k}={json.dumps(v)}" for k, v in model["options"].items()) or None
        )
        for phase in "queue", "compute":
            figures = (_duration(model[f"{phase}_{rank}_seconds"]) for rank in ("p50", "p99"))
            model[f"{phase}_p50/p99"] = "/".join(figures) if model["executions"] else None
        for key, lack in ("unbatched_reason", "not batched"), ("eager_reason", "no CUDA graph"):
            if model[key]:
                model["reason"] = "; ".join(
                    filter(None, (model["reason"], f"{lack}: {model[key]}"))
                )
    columns = [c for c in _COLUMNS if all(c in model for model in found["models"])]
    if not any(model["streams"] for model in found["models"]):
        columns.remove("state_bytes")
    rows = [["-" if m[c] is None else m[c] for c in columns] for m in found["models"]]
    print_table([[column.upper() for column in columns], *rows] if rows else [["no models"]])
    alone = [(m["name"], n, why) for m in found["models"] for why, n in m["ran_alone"].items()]
    if alone:
        print()
        print_table([("NAME", "RAN ALONE", "REASON"), *alone])


def stop(arguments: argparse.Namespace) -> None:
    path = socket_path(arguments.address)
    if _forget_names(path):
        return print("the driver had died, and its names are now gone", file=sys.stderr)
    with _reaching(path) as deadline, closing(ClientSession(path, deadline)) as session:
        session.rpc.call("IDriver/stop", pb.Empty(), pb.StatusReply, deadline)
        session.rpc.close()
        session.lifeline.wait_until_cut()
    return None


def _forget_names(path: str) -> bool:
    """Those that a dead driver has left for the next one."""
    if os.path.isdir(names := driver_folders.names_folder(path)):
        with suppress(OSError):  # The driver lives, and has the lock.
            lock = LockFile(f"{path}.lock")
            shutil.rmtree(names)
            driver_folders.sweep()
            lock.release()
            return True
    return False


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


def _listed(items: Sequence[object], most: int) -> str | None:
    others = f",+{len(items) - most}" if len(items) > most else ""
    return ",".join(map(str, items[:most])) + others or None


def _summed_up(running: list[dict[str, Any]]) -> str | None:
    """Each method with its number of calls, and the age of the oldest."""
    ages: dict[str, list[float]] = {}
    for call in running:
        ages.setdefault(call["method"] or "run", []).append(call["seconds"])
    shown = [
        f"{method}{f'*{len(found)}' * (len(found) > 1)}:{_duration(max(found))}"
        for method, found in ages.items()
    ]
    return _listed(shown, _MOST_METHODS)


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{float(f'{seconds * scale:.2g}'):g}{unit}"


def _spelled(capabilities: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}: {' '.join(value) if isinstance(value, list) else value}"
        for name, value in capabilities.items()
    )


def _fields(message: pb.DriverStatus | pb.ModelStatus) -> dict[str, Any]:
    names = (field.name for field in message.DESCRIPTOR.fields if field.name != "options_json")
    return {name: getattr(message, name) for name in names}
