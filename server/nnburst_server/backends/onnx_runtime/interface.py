"""Reads a session's inputs, outputs and metadata."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import onnxruntime as ort

from nnburst_shared.contract.elements import STRING, dtype_named
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.types import UNKNOWN, Interface, TensorSpec
from nnburst_shared.system.raw_tensors import onnx_type

from ...onnx_outline import Outline
from .. import ModelFile
from .c_session import METADATA_TEXTS, CSession

_NUMPY_NAMES = {"float": "float32", "double": "float64", "float8e8m0": "float8_e8m0fnu"}
_STRUCTURES = "seq(", "map(", "optional("
_METADATA = "custom_metadata_map", *METADATA_TEXTS, "version"


def read_interface(
    session: ort.InferenceSession | CSession, outline: Outline, file: ModelFile
) -> Interface:
    inputs, optional = session.get_inputs(), session.get_overridable_initializers()
    outputs = session.get_outputs()

    def spec(value: ort.NodeArg, is_optional: bool = False) -> TensorSpec:
        if value.type.startswith(_STRUCTURES):
            return TensorSpec(value.name, STRING, (), (), is_optional, value_type=value.type)
        shape = tuple(extent if isinstance(extent, int) else UNKNOWN for extent in value.shape)
        return TensorSpec(
            value.name,
            _dtype(value, file),
            shape if shape or value.name in outline.values_with_rank else None,
            tuple(extent if isinstance(extent, str) else "" for extent in value.shape),
            is_optional,
        )

    metadata = {}
    for name in _METADATA:
        with suppress(UnicodeDecodeError):  # The model runs all the same.
            metadata[name] = getattr(session.get_modelmeta(), name)
    facts = {
        "is_random": outline.is_random,
        "is_seeded": outline.is_seeded,
        "structure_shapes": {
            value.name: value.shape
            for value in (*inputs, *outputs)
            if value.type.startswith(_STRUCTURES)
        },
    }
    return Interface(
        (
            *(spec(value, value.type.startswith("optional(")) for value in inputs),
            *(spec(value, True) for value in optional),
        ),
        tuple(map(spec, outputs)),
        metadata_json=json.dumps(metadata),
        engine_json=json.dumps(facts),
    )


def with_facts(interface: Interface, **facts: object) -> Interface:
    return interface._replace(engine_json=json.dumps(json.loads(interface.engine_json) | facts))


def _dtype(value: ort.NodeArg, file: ModelFile) -> np.dtype[Any]:
    name = value.type.removeprefix("tensor(").removesuffix(")")
    try:
        onnx_type(dtype := dtype_named(_NUMPY_NAMES.get(name, name.replace("float8e", "float8_e"))))
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"{value.name!r} of {file.label} is a {value.type}, which cannot be passed; "
            "export the model with dense tensors of another type"
        ) from None
    return dtype
