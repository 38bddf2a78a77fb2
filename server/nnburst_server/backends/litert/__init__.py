""".tflite models, with LiteRT. Every worker imports this package, so it imports no engine."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import DeviceType, Interface, PrepareOptions

from ... import native
from .. import Backend, DeviceInfo, Environment, ModelFile, Program, engine_options, import_extra
from .compiled import CompiledModels, can_compile
from .inspection import inspect
from .interpreter import Interpreter, spec_of
from .program import LiteRtProgram
from .rows import follow_rows

# A larger model's runs are so long that Python's part in a call does not matter.
_SMALL_MODEL_BYTES = 8 << 20
_MISSING_OPERATOR = re.compile("unresolved custom op|Select TensorFlow op")


class LiteRtBackend(Backend):
    def devices(self) -> Sequence[DeviceInfo]:
        return [DeviceInfo("cpu", DeviceType.CPU)]

    def supports(self, head: bytes) -> bool:
        return head[4:8] == b"TFL3"

    def prepare(
        self, file: ModelFile, device: str, options: PrepareOptions, environment: Environment
    ) -> Program:
        engine = import_extra("ai_edge_litert.interpreter", "tflite", file.label)
        content = Path(file.path).read_bytes()
        given = engine_options(options)

        def new_interpreter(threads: int) -> Interpreter:
            settings = {"num_threads": threads, **_keywords(engine, given)}
            return Interpreter(
                engine.Interpreter(model_content=content, **settings), options.signature
            )

        try:
            first = new_interpreter(options.threads)
            is_allocated = _allocate(first)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"cannot load {file.label}: {error}") from None
        sides, facts = (first.inputs, first.outputs), inspect(content)
        # Resizing wipes the state, and a call that is refused must leave it as it was.
        is_strict = facts.has_state and is_allocated
        inputs = tuple(spec_of(name, found, not is_strict) for name, found in first.inputs.items())
        outputs = tuple(spec_of(*entry) for entry in first.outputs.items())
        interface = Interface(inputs, outputs, facts.has_state)
        program = LiteRtProgram(interface, new_interpreter, options.threads)
        program.placement = {"cpu": facts.operators}
        indices = [{name: found["index"] for name, found in side.items()} for side in sides]
        program.row_follower = partial(follow_rows, content, first.signature, indices)
        if facts.has_state or not is_allocated:
            return program
        program.idle.append(first)
        is_plain = (
            facts.has_fixed_shapes and not given and options.max_batch == 1 and not options.state
        )
        if (
            is_plain
            and native.path()
            and len(content) <= _SMALL_MODEL_BYTES
            and can_compile(interface)
        ):
            inputs, outputs = (
                tuple(
                    replace(spec, shape=tuple(side[spec.name]["shape"].tolist())) for spec in specs
                )
                for specs, side in zip((inputs, outputs), sides, strict=True)
            )
            program.compiled = CompiledModels(
                content, Interface(inputs, outputs), environment.cpu.threads
            )
        return program


def _keywords(engine: ModuleType, given: dict[str, Any]) -> dict[str, Any]:
    keywords = dict(given)
    if (kind := given.get(name := "experimental_op_resolver_type")) is not None:
        kinds = engine.OpResolverType
        keywords[name] = kinds[kind] if isinstance(kind, str) else kinds(kind)
    if libraries := given.get(name := "experimental_delegates"):
        keywords[name] = [engine.load_delegate(library["path"]) for library in libraries]
    return keywords


def _allocate(interpreter: Interpreter) -> bool:
    """Returns False for a model that works only once its inputs have been resized."""
    try:
        interpreter.allocate_as_declared()
    except RuntimeError as error:
        if _MISSING_OPERATOR.search(str(error)):
            raise
        return False
    return True
