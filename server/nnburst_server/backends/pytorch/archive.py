"""Opens a .pt2 file whose classes and operators this process has not imported.

The file names the classes of its arguments and results, and PyTorch wants them registered. Only
their fields matter here, so each gets a stand-in.
"""

import collections
import json
import re
import threading
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any, BinaryIO

import torch
from torch.utils import _pytree as pytree

from ..capture_gate import gate

_NAMED_TUPLE = "collections.namedtuple"
_NAMESPACE = re.compile(rb'"target": "torch\.ops\.(\w+)\.(\w+)')
_MODULE_OF_NAMESPACE = {"quantized_decomposed": "torch.ao.quantization.fx._decomposed"}
_new_named_tuple: Any = collections.namedtuple
_registry_lock = threading.Lock()


class _StandIn:
    def __init__(self, children: Iterable[Any], context: Any) -> None:
        self.children, self.context = list(children), context

    def flatten(self) -> tuple[list[Any], Any]:
        return self.children, self.context

    def flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        names = self.context
        if isinstance(names, list) and names and isinstance(names[0], list):
            names = names[0]  # A dataclass lists its fields that are None too.
        is_named = isinstance(names, list) and len(names) == len(self.children)
        if is_named and all(isinstance(name, str) for name in names):
            keys = list(map(pytree.GetAttrKey, names))
        else:
            keys = list(map(pytree.SequenceKey, range(len(self.children))))
        return list(zip(keys, self.children, strict=True)), self.context


def open_program(content: BinaryIO, imports: Iterable[str]) -> torch.export.ExportedProgram:
    """`imports` are the modules that define its custom operators."""
    for module in imports:
        _import(module)
    with zipfile.ZipFile(content) as archive:
        described = [archive.read(n) for n in archive.namelist() if n.endswith("models/model.json")]
    content.seek(0)
    with _registry_lock:
        stand_ins: list[tuple[str, type]] = []
        try:
            for text in described:
                _import_operators(text)
                stand_ins += _register_stand_ins(json.loads(text)["graph_module"])
            return torch.export.load(content)
        finally:
            for name, kind in stand_ins:  # The next model may mean another class by the name.
                if pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name) is kind:
                    del pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name]


def _import(module: str) -> None:
    with gate:  # Its code may use the GPU.
        import_module(module)


def _import_operators(described: bytes) -> None:
    for found in set(_NAMESPACE.findall(described)):
        namespace, name = (part.decode() for part in found)
        if not hasattr(getattr(torch.ops, namespace), name):
            if find_spec(module := _MODULE_OF_NAMESPACE.get(namespace, namespace)):
                _import(module)
            if not hasattr(getattr(torch.ops, namespace), name):
                raise ValueError(
                    f"it uses the operator {namespace}::{name}; name the module that defines it, "
                    "as in options={'imports': ['my_operators']}"
                )


def _register_stand_ins(module: dict[str, Any]) -> Iterator[tuple[str, type]]:
    signatures = filter(None, (call["signature"] for call in module["module_call_graph"]))
    left = [json.loads(s[side])[1] for s in signatures for side in ("in_spec", "out_spec")]
    while left:
        left += (node := left.pop())["children_spec"]
        name = node["context"] if node["type"] == _NAMED_TUPLE else node["type"]
        if not name or name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            continue
        if node["type"] == _NAMED_TUPLE:
            fields = module["treespec_namedtuple_fields"][name]["field_names"]
            kind = _new_named_tuple("StandIn", fields, rename=True)
            pytree._register_namedtuple(kind, serialized_type_name=name)
        else:
            pytree.register_pytree_node(
                kind := type("StandIn", (_StandIn,), {}),
                _StandIn.flatten,
                kind,
                serialized_type_name=name,
                to_dumpable_context=json.dumps,
                from_dumpable_context=_read_context,
                flatten_with_keys_fn=_StandIn.flatten_with_keys,
            )
        yield name, kind


def _read_context(dumped: Any) -> Any:
    with suppress(TypeError, ValueError):  # A class may have dumped it in a way of its own.
        return json.loads(dumped)
    return dumped
