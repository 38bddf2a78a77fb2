"""The stand-ins for a shared object and its parts. They have no public names, so none can clash."""

import functools
import operator
import weakref
from collections.abc import Callable, Generator
from typing import Any, Self

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.objects import hosting
from nnburst_shared.objects.messages import (
    CALL,
    COPY,
    DELETE,
    GET,
    METHOD,
    NAMES,
    SET,
    VALUE,
    WITH_REFERENCES,
    Address,
    Description,
)
from nnburst_shared.system.finalizers import Finalizer

from .._calls.message_workspace import Reply
from .._calls.object_caller import ObjectCaller
from .._calls.resilient_object import ResilientObject
from . import stored_proxy
from .object_handle import ObjectHandle
from .replies import load_with_references, raise_failure
from .stream import Stream


class Target:
    """What a proxy and its methods stand for. The worker keeps a part while its target lives."""

    def __init__(
        self,
        handle: ObjectHandle,
        caller: ObjectCaller | None = None,
        description: Description | None = None,
        root: "Target | None" = None,
    ) -> None:
        self.handle, self.caller, self.description = handle, caller, description
        self.address: Address | None = description and description[0]
        self._root = root
        self._proxy: Callable[[], Proxy | None] = lambda: None

    @property
    def proxy(self) -> "Proxy":
        if (proxy := self._proxy()) is None:
            proxy = self.proxy_class()()
            vars(proxy)["__nnburst_target__"], self._proxy = self, weakref.ref(proxy)
        return proxy

    def proxy_class(self) -> "type[Proxy]":
        if self.description:
            return _class_with(SharedPart, self.description[3])
        if not self.handle.facts:
            return _UnbuiltObject
        special = (name for name in self.handle.facts["methods"] if name.startswith("__"))
        return _class_with(SharedObject, tuple(special))

    def ask(self, kind: int, name: str, *args: Any) -> Any:
        caller, reply = self.handle.call((kind, self.address, name, args, {}), self.caller)
        if reply[0] == METHOD:
            return (_CoroutineMethod if reply[1] else Method)(self, name)
        return self.outcome(caller, reply)

    def outcome(self, caller: ObjectCaller, reply: Reply) -> Any:
        kind, value = self._resolve(caller, reply)
        return value if kind == VALUE else raise_failure(kind, value)

    def _resolve(self, caller: ObjectCaller, reply: Reply) -> Reply:
        if reply[0] < WITH_REFERENCES:
            return reply
        refer = functools.partial(Target._refer, self._root or self, caller)
        if callable(reply[1]):  # From an inline object.
            return reply[0] - WITH_REFERENCES, reply[1](refer)
        return reply[0] - WITH_REFERENCES, load_with_references(*reply[1], refer)  # type: ignore[call-arg]

    def _refer(self, caller: ObjectCaller, description: Description | None) -> Any:
        if not description:
            return self.proxy
        (number, path), identity, _, special = description
        handle = self.handle
        if special is None:
            return Stream(handle, caller, number, functools.partial(self._resolve, caller))
        if known := handle.parts.get(identity):
            caller.drop(number, is_urgent=False)
            return known.proxy
        handle.parts[identity] = part = Target(handle, caller, description, self)
        Finalizer(part, caller.drop, number, path is None)  # An attribute lives on anyway.
        return part.proxy


class Method:
    """A method of a shared object, or of a part."""

    __slots__ = ("_name", "_only_caller", "_target")

    def __init__(self, target: Target, name: str) -> None:
        self._target = target
        self._name = name
        is_plain = name not in target.handle.facts["batched"]
        self._only_caller = target.handle.only_caller if is_plain else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self._target
        operation = CALL, target.address, self._name, args, kwargs
        if caller := self._only_caller:
            reply = caller.call(operation, None)
        else:
            caller, reply = target.handle.call(operation, target.caller)
        return reply[1] if reply[0] == VALUE else target.outcome(caller, reply)

    async def run_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls it, and waits on the event loop."""
        target = self._target
        operation = CALL, target.address, self._name, args, kwargs
        return target.outcome(*await target.handle.call_async(operation, target.caller))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._target.proxy, self._name)

    def __repr__(self) -> str:
        return f"<method {self._name} of the shared object {self._target.handle.label!r}>"


class _CoroutineMethod(Method):
    __slots__ = ()
    __call__ = Method.run_async


class Proxy:
    __nnburst_target__: Target

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):  # Libraries probe for these.
            raise AttributeError(f"a shared object has no attribute {name!r}")
        target = _built(self)
        facts = target.handle.facts
        if target.address or name not in facts["methods"]:
            return target.ask(GET, name)
        kind = _CoroutineMethod if name in facts["coroutines"] else Method
        vars(self)[name] = method = kind(target, name)
        return method

    def __setattr__(self, name: str, value: object) -> None:
        _change(self, SET, name, value)

    def __delattr__(self, name: str) -> None:
        _change(self, DELETE, name)

    def __dir__(self) -> list[str]:
        return list(_built(self).ask(NAMES, ""))

    def __deepcopy__(self, memo: object) -> Any:
        return _built(self).ask(COPY, "")

    def __nnburst_reduce_for__(self, called: ResilientObject) -> tuple[Any, ...] | None:
        """As an argument of a call on `called`."""
        target = self.__nnburst_target__
        own = (caller.shared for caller in target.handle.callers)
        digest = called.spec.digest
        is_same = any(
            shared is called or (digest and shared.spec.digest == digest) for shared in own
        )
        return (hosting.argument_at, (target.address,)) if is_same else None


class SharedObject(Proxy):
    """Has the methods and attributes of an object in the driver. Made by `nnburst.share`."""

    __module__ = "nnburst"  # Pickles then use the public name, which never moves.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        release(self)

    def __reduce__(self) -> tuple[Any, ...]:
        handle = self.__nnburst_target__.handle
        return handle.reduce() or (SharedObject.__nnburst_unpickle__, stored_proxy.dump(handle))

    @staticmethod
    def __nnburst_unpickle__(*state: Any) -> Proxy:
        return Target(stored_proxy.load(*state)).proxy

    def __repr__(self) -> str:
        handle = self.__nnburst_target__.handle
        state = ", released" if handle.is_closed else ""
        return f"<nnburst.SharedObject {handle.label!r}{state}>"


SharedObject.__nnburst_unpickle__.__module__ = "nnburst"


class SharedPart(Proxy):
    """Stands for a value that stays in a shared object's worker."""

    def __reduce__(self) -> tuple[Any, ...]:
        """As the part itself would, it leaves this process as a copy."""
        return operator.getitem, ([self.__deepcopy__(None)], 0)

    def __repr__(self) -> str:
        target = self.__nnburst_target__
        assert target.description
        return f"<{target.description[2]} in the shared object {target.handle.label!r}>"


def release(shared: SharedObject) -> None:
    """Lets go of a shared object, as dropping the proxy does, and ends its running calls."""
    if not isinstance(shared, SharedObject):
        raise InvalidArgumentError(f"expected what share returns, not {type(shared).__name__}")
    shared.__nnburst_target__.handle.close()


def _built(proxy: Proxy) -> Target:
    target = proxy.__nnburst_target__
    if type(proxy) is _UnbuiltObject:
        target.handle.build()
        object.__setattr__(proxy, "__class__", target.proxy_class())
    return target


def _change(proxy: Proxy, kind: int, name: str, *value: object) -> None:
    (target := _built(proxy)).ask(kind, name, *value)
    vars(proxy).pop(name, None)
    if not target.address and name in (methods := target.handle.facts["methods"]):
        methods.remove(name)


def _forwarding(name: str) -> property:
    kind = _CoroutineMethod if name in ("__anext__", "__aenter__") else Method

    def find(self: Proxy) -> Any:
        if name not in (found := vars(self)):
            target = self.__nnburst_target__
            is_async = not target.address and name in target.handle.facts["coroutines"]
            found[name] = (_CoroutineMethod if is_async else kind)(target, name)
        return found[name]

    return property(find)


def _exit(self: Proxy, kind: type | None, error: BaseException | None, _: object) -> Any:
    """A traceback cannot be sent. An error that cannot either must still leave the block."""
    leave = Method(self.__nnburst_target__, "__exit__")
    try:
        return leave(kind, error, None)
    except InvalidArgumentError as refusal:
        if refusal.__cause__ or not error:
            raise
    return leave(RuntimeError, RuntimeError(repr(error)), None)


async def _exit_async(self: Proxy, kind: type | None, error: object, _: object) -> Any:
    return await Method(self.__nnburst_target__, "__aexit__").run_async(kind, error, None)


def _await(self: Proxy) -> Generator[Any, None, Any]:
    return Method(self.__nnburst_target__, "__await__").run_async().__await__()


async def _next_async(self: Proxy) -> Any:
    target = self.__nnburst_target__
    caller, reply = await target.handle.call_async(
        (CALL, target.address, "__next__", (), {}), target.caller
    )
    try:
        return target.outcome(caller, reply)
    except StopIteration:
        raise StopAsyncIteration from None


_ADAPTED = {"__exit__": _exit, "__aexit__": _exit_async, "__await__": _await}
_FOR_ITERATORS = {"__aiter__": lambda self: self, "__anext__": _next_async}


@functools.cache
def _class_with(base: type[Proxy], special: tuple[str, ...]) -> type[Proxy]:
    """Python looks for special methods in the class, so each set of them has one."""
    own = ("__enter__", "__exit__", "__repr__") if base is SharedObject else ()
    members: dict[str, Any] = {"__module__": "nnburst", "__hash__": object.__hash__}
    members |= _FOR_ITERATORS if "__next__" in special else {}
    members |= {
        name: _ADAPTED.get(name) or _forwarding(name) for name in special if name not in own
    }
    return type(base.__name__, (base,), members)


def _after_building(name: str, operation: Callable[..., Any]) -> property:
    def find(self: Proxy) -> Any:
        _built(self)
        return getattr(self, name, None) or functools.partial(operation, self)

    return property(find)


_UnbuiltObject: type[Proxy] = type(
    "SharedObject",
    (SharedObject,),
    {
        f"__{name}__": _after_building(f"__{name}__", operation)
        for name, operation in {
            "len": len,
            "bool": bool,
            "iter": iter,
            "next": next,
            "aiter": aiter,
            **{name: getattr(operator, name) for name in ("call", "contains", "getitem")},
            **{name: getattr(operator, name) for name in ("setitem", "delitem")},
        }.items()
    },
)
