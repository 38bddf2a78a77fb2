""".tflite models, with LiteRT. Every worker imports this package, so it imports no engine."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import DeviceType, Interface, PrepareOptions

from ... import native
from .. import Backend, DeviceInfo, Environment, ModelFile, Program, import_extra
from .compiled import CompiledModels, can_compile
from .inspection import inspect
from .interpreter import Interpreter, spec_of
from .program import LiteRtProgram

# A larger model's runs are so long that Python's part in a call does not matter.
_SMALL_MODEL_BYTES = 8 << 20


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
        given = json.loads(options.options_json or "{}")

        def new_interpreter(threads: int) -> Interpreter:
            settings = {"num_threads": threads, **given}
            return Interpreter(
                engine.Interpreter(model_content=content, **settings), options.signature
            )

        try:
            first = new_interpreter(options.threads)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"cannot load {file.label}: {error}") from None
        sides, facts = (first.inputs, first.outputs), inspect(content)
        inputs, outputs = (tuple(map(spec_of, side, side.values())) for side in sides)
        interface = Interface(inputs, outputs, facts.has_state)
        program = LiteRtProgram(interface, new_interpreter, options.threads)
        program.placement = {"cpu": facts.operators}
        if facts.has_state:
            return program
        program.idle.append(first)
        is_plain = facts.has_fixed_shapes and not given and options.max_batch == 1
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
