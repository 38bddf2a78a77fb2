"""The `nnburst` command."""

import argparse
import os
import signal
import sys

from nnburst_shared import __version__
from nnburst_shared.contract import serve_options
from nnburst_shared.contract.errors import Error

from ..hal._launch import DAEMON_COMMAND
from . import bench, conformance, control, inspection, logs, names, run


def main() -> int:
    arguments = _parse(sys.argv[1:])
    try:
        arguments.command(arguments)
    except Error as error:
        print(f"nnburst: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # Or Python would complain as it flushes stdout.
    return 0


def _serve(arguments: argparse.Namespace) -> None:
    os.execv(sys.executable, [*DAEMON_COMMAND, *sys.argv[2:]])


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="nnburst", description="Run neural networks in a shared driver process."
    )
    parser.add_argument("--version", action="version", version=f"nnburst {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary, command, add_options in [
        ("serve", "run the driver in the foreground", _serve, serve_options.add_to),
        ("run", "run a model once", run.run, run.add_options),
        (
            "inspect",
            "show a model's inputs, outputs and state, and whether it can batch",
            inspection.inspect,
            inspection.add_options,
        ),
        (
            "publish",
            "make a model the next version of a name",
            names.publish,
            names.add_publish_options,
        ),
        ("unpublish", "take a name away", names.unpublish, names.add_name),
        ("status", "show the driver's devices and models", control.status, control.add_options),
        ("logs", "show what the driver or a model has printed", logs.logs, logs.add_options),
        ("stop", "stop the driver once its running calls end", control.stop, None),
        ("bench", "time each transport beside the engine", bench.bench, bench.add_options),
        ("conformance", "run HAL test vectors", conformance.conformance, conformance.add_options),
    ]:
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        sub.set_defaults(command=command)
        if add_options:
            add_options(sub)
        sub.add_argument(
            "--address",
            metavar="unix:PATH",
            help="the driver's socket (default: $NNBURST_ADDRESS, or this environment's own)",
        )
    if words and words[0] in commands.choices:  # Only this way may options stand between files.
        return commands.choices[words[0]].parse_intermixed_args(words[1:])
    return parser.parse_args(words)
