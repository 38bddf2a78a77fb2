"""Finds or builds the inline object for a call of `share`."""

import pickle
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from time import monotonic
from typing import Any

import cloudpickle

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.names import replica_identity
from nnburst_shared.objects.fingerprint import fingerprint
from nnburst_shared.system.finalizers import Finalizer

from ..proxy import Target
from ..share import describe_object, share
from . import VARIABLE, copies, objects, refusal
from .handle import InlineHandle
from .hosted import InlineObject, Plan

_lock = threading.RLock()
_kept: dict[InlineObject, float] = {}
"""Until when."""


def share_inline(
    factory: Any,
    name: str | None,
    settings: Mapping[str, Any],
    keep: float,
    wait: bool,
    timeouts: tuple[float | None, float | None],
) -> Any:
    for keyword in "python", "requirements":
        if settings.get(keyword) is not None:
            raise refusal(f"{keyword}=")
    with _lock:
        for expired in [hosted for hosted, until in _kept.copy().items() if until < monotonic()]:
            del _kept[expired]
        hosted = _find(factory, name, settings) if factory is not None else _find_named(str(name))
        handle = InlineHandle(hosted, *timeouts, partial(_reduce, timeouts))
    if wait:
        try:
            handle.build()
        except BaseException:
            handle.close()
            raise
    if keep:
        handle.on_close = Finalizer(handle, _keep, hosted, keep)
    return Target(handle).proxy


def _keep(hosted: InlineObject, seconds: float) -> None:
    _kept[hosted] = max(_kept.get(hosted, 0.0), monotonic() + seconds)


def _find_named(name: str) -> InlineObject:
    if hosted := _alive().get(replica_identity(name, 0)):
        return hosted
    raise InvalidArgumentError(
        f"this process shares no object as {name!r}, and with {VARIABLE}=1 no driver is asked; "
        "share it with its factory first"
    )


def _alive() -> dict[bytes, InlineObject]:
    """A traceback may still refer to an object that all its clients have let go of."""
    return {key: found for key, found in objects.items() if found.clients or found in _kept}


def _find(factory: Any, name: str | None, settings: Mapping[str, Any]) -> InlineObject:
    args, kwargs = settings["args"], settings["kwargs"] or {}
    with _mocks_pickled_as_numbers():
        (first, *_), options = describe_object(factory, name, settings)
        digest = fingerprint((tuple(args), sorted(kwargs.items())))
    for keyword, most in ("threads", limits.THREADS), ("max_batch", limits.BATCH_ROWS):
        # Otherwise the driver checks these.
        if not (isinstance(count := options[keyword] or 0, Integral) and 0 <= int(count) <= most):
            raise InvalidArgumentError(f"{keyword} must be 1 to {most}, not {count!r}")
    plan = Plan(first.identity, first.label, first.terms, first.content, dict(settings), digest)
    for hosted in _alive().values():
        known = hosted.plan
        # Here, unlike in a worker, the building may have changed what its factory refers to.
        is_repeated = hosted.recipe[0] is factory and known.of_arguments == digest
        if known.identity == plan.identity or (
            is_repeated and known.terms == plan.terms and hosted.name == name
        ):
            for term in (term for term, ours in known.terms.items() if plan.terms[term] != ours):
                raise InvalidArgumentError(
                    f"{name!r} is shared with {term} {known.terms[term]}, and not "
                    f"{plan.terms[term]}; give the same, or choose another name"
                )
            return hosted
    objects[plan.identity] = hosted = InlineObject((factory, args, kwargs), name, plan)
    return hosted


@contextmanager
def _mocks_pickled_as_numbers() -> Iterator[None]:
    """So a recipe may hold mocks, and is otherwise checked and compared as for a worker."""
    if not (kind := copies.mock_class()):
        yield
        return
    kind.__reduce_ex__ = lambda mock, _: (int, (id(mock),))
    try:
        yield
    finally:
        del kind.__reduce_ex__


def _reduce(timeouts: tuple[float | None, float | None], hosted: InlineObject) -> tuple[Any, ...]:
    try:
        stored = cloudpickle.dumps((hosted.recipe[0], hosted.name, hosted.plan.keywords))
    except pickle.PicklingError:  # It holds a mock.
        stored = b""
    return _unpickle, (hosted.plan.identity, stored, timeouts)


def _unpickle(identity: bytes, stored: bytes, timeouts: tuple[float | None, float | None]) -> Any:
    """Another process shares the object anew."""
    with _lock:
        if hosted := _alive().get(identity):
            handle = InlineHandle(hosted, *timeouts, partial(_reduce, timeouts))
            handle.facts = hosted.facts
            return Target(handle).proxy
    if not stored:
        raise InvalidArgumentError(
            "this inline object was built with mocks, and has gone with them"
        )
    factory, name, keywords = pickle.loads(stored)
    return share(factory, name=name, timeout=timeouts[0], call_timeout=timeouts[1], **keywords)
