"""Prints, as JSON, all that a program may rely on in the nnburst that this Python imports."""

import enum
import inspect
import json
import re
import subprocess
import sys

import nnburst
from nnburst_server import backends
from nnburst_shared.proto import hal_pb2

COMMANDS = "serve", "run", "status", "stop", "bench", "conformance"
# Programs get these from other objects, so their constructors are not for them.
NOT_CONSTRUCTED = {
    "nnburst": ["BoundCall", "Model"],
    "nnburst.hal": [
        *("Buffer", "Burst", "Connection", "Device", "Execution", "Fence", "Hold"),
        *("PreparedModel", "ReusableExecution"),
    ],
}


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # It is written in C.
        return None
    return [(p.name, p.kind.name, None if p.default is p.empty else repr(p.default)) for p in found]


def python_names():
    for module in nnburst, nnburst.hal, backends:
        for name in module.__all__:
            value, label = getattr(module, name), f"{module.__name__}.{name}"
            yield label, parameters(value) if inspect.isfunction(value) else None
            if not inspect.isclass(value):
                continue
            if issubclass(value, enum.Enum):
                yield from ((f"{label}.{member.name}={member.value}", None) for member in value)
                continue
            if name not in NOT_CONSTRUCTED.get(module.__name__, ()):
                yield f"{label}()", parameters(value)
            yield from ((f"{label} is a {base.__name__}", None) for base in value.__mro__)
            for member, held in inspect.getmembers(value):
                if not member.startswith("_"):
                    yield (
                        f"{label}.{member}",
                        parameters(held) if inspect.isfunction(held) else None,
                    )


def flags():
    for command in COMMANDS:
        text = subprocess.check_output([sys.executable, "-m", "nnburst", command, "-h"], text=True)
        yield from (f"{command} {flag}" for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


def wire():
    file = hal_pb2.DESCRIPTOR
    for service in file.services_by_name.values():
        for method in service.methods:
            yield f"{method.full_name}({method.input_type.name}) {method.output_type.name}"
    enums = list(file.enum_types_by_name.values())
    for message in file.message_types_by_name.values():
        enums += message.enum_types
        for field in message.fields:
            kind = getattr(field.message_type or field.enum_type, "name", field.type)
            yield f"{field.full_name}={field.number} {kind} {field.is_repeated}"
    yield from (f"{kind.full_name}.{v.name}={v.number}" for kind in enums for v in kind.values)


print(json.dumps(dict(python_names()) | dict.fromkeys([*flags(), *wire()])))
