"""A proxy as plain data, for its pickle."""

import json
from dataclasses import replace
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.system.address import chosen_path
from nnburst_shared.system.paths import is_installed

from .. import hal
from .._calls import ray_transfer
from .._calls.load_spec import LoadSpec
from .._calls.resilient_object import Ingredients, ResilientObject
from .object_handle import ObjectHandle

_FORMAT = 3
_SECONDS_BETWEEN_TASKS = 60
"""Ray ends a worker that is idle or has used a GPU, and the next one is to find the object."""


def dump(handle: ObjectHandle) -> tuple[Any, ...]:
    replicas = []
    for shared in (caller.shared for caller in handle.callers):
        shared.check_open()
        source, (files, checksums) = tuple(shared.spec.source), shared.ingredients
        # A pickle holds no variable, since some are secrets. And it must outlast an upgrade.
        spec = vars(shared.spec) | {"source": source if shared.spec.followed else source[:-1]}
        origin = shared.origin_for_pickle
        spec["origin"] = origin and tuple(origin)
        own_files = [file for file in files if not is_installed(file[0])]
        replicas.append((spec, shared.changed_page, own_files, checksums))
    is_name = bool(handle.callers[0].shared.spec.followed)
    return _FORMAT, is_name, replicas, handle.timeout, handle.call_timeout, handle.facts


def load(version: int, *state: Any) -> ObjectHandle:
    if version > _FORMAT:
        raise InvalidArgumentError("a later release of nnburst pickled this object; upgrade")
    is_name, replicas, timeout, call_timeout, facts = (
        state if version == _FORMAT else _from_earlier_format(version, *state)
    )
    kind = hal.FollowedName if is_name else hal.PythonObject
    objects = [
        ResilientObject(_spec_here(spec, kind(*spec["source"])), changed, Ingredients(*read))
        for spec, changed, *read in replicas
    ]
    handle = ObjectHandle(objects, timeout, call_timeout)
    if "batched" in facts:  # Otherwise the first use asks the worker.
        handle.use_facts(facts)
    return handle


def _spec_here(stored: dict[str, Any], source: hal.PythonObject | hal.FollowedName) -> LoadSpec:
    """On another node of a Ray cluster, the object is that node's own."""
    spec = replace(LoadSpec(**stored), source=source, origin=None)
    origin = stored.get("origin") and ray_transfer.Origin(*stored["origin"])
    node = ray_transfer.current_node()
    if not origin or node in (None, origin.node):
        # It keeps such an origin, in case it is sent on from here.
        return replace(spec, origin=origin) if origin and origin.must_stay and node else spec
    engine = spec.engine | {"keep": max(spec.engine.get("keep", 0), _SECONDS_BETWEEN_TASKS)}
    return replace(spec, address=chosen_path(None), engine=engine, origin=origin)


def _from_earlier_format(
    version: int, specs: list[Any], is_stateful: bool, call_timeout: float | None, _: object
) -> tuple[Any, ...]:
    """Format 1 is of a factory, and 2 of a name. Their recipes do not say `stateful`."""
    for spec in specs if version == 1 else ():
        identity, label, terms, count, content, _ = spec["source"]
        settings, pickles = content.split(b"\n", 1)
        settings = json.dumps(json.loads(settings) | {"stateful": is_stateful or None}).encode()
        terms = terms | {"stateful": repr(is_stateful or None)}
        # Objects among the arguments were summed up in another way, and so was the code.
        if "'<" in terms.get("the arguments", ""):
            del terms["the arguments"]
        spec["source"] = identity, label, terms, count, b"\n".join((settings, pickles)), {}
    changed = "an object of an earlier release" if is_stateful else ""
    return version == 2, [(spec, changed, [], {}) for spec in specs], None, call_timeout, {}
