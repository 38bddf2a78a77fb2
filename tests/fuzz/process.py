"""TARGET CORPUS OPTIONS...: fuzzes one target. With a file for CORPUS, it runs that input."""

import random
import re
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import atheris
from google.protobuf.message import DecodeError

from .messages import mutate

_VALUE = re.compile(rb'"[^"]*"|[\w.+-]+|\[[^][]*\]|\{[^{}]*\}')
name, corpus = sys.argv[1], Path(sys.argv[2])
with atheris.instrument_imports(include=["nnburst_server", "nnburst_shared"]):
    from nnburst_shared.contract.errors import Error

    target = import_module(f"{__package__}.{name}")


def run(data):
    with suppress(Error):
        target.run(data)


def mutator(data, most_bytes, seed):
    """Changing bytes mostly breaks a message, so two of three changes are made to a field."""
    chance = random.Random(seed)
    if chance.randrange(3):
        with suppress(DecodeError):
            mutate(message := target.MESSAGE.FromString(data), chance)
            return message.SerializeToString()[:most_bytes]
    return atheris.Mutate(data, most_bytes)


def text_mutator(data, most_bytes, seed):
    """Half of the changes put another value in the place of one, which keeps the syntax."""
    chance = random.Random(seed)
    if chance.randrange(2) and (values := list(_VALUE.finditer(data))):
        start, end = chance.choice(values).span()
        new = chance.choice([*target.VALUES, chance.choice(values)[0].decode(errors="replace")])
        return (data[:start] + new.encode() + data[end:])[:most_bytes]
    return atheris.Mutate(data, most_bytes)


if corpus.is_dir():
    for number, content in enumerate(target.seeds()):
        (corpus / f"seed{number}").write_bytes(content)
chosen = mutator if hasattr(target, "MESSAGE") else hasattr(target, "VALUES") and text_mutator
keywords = {"custom_mutator": chosen} if chosen else {}
atheris.Setup([sys.argv[0], *sys.argv[2:]], run, **keywords)
atheris.Fuzz()
