"""The stand-in for a shared object. It has no public name of its own, so none can clash."""

import functools
from typing import Any, NoReturn, Self

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.objects.messages import CALL, GET, METHOD, VALUE

from .. import hal
from .._calls.load_spec import LoadSpec
from .object_handle import ObjectHandle
from .replies import outcome

# The formats of pickles.
_PICKLE_OF_A_FACTORY, _PICKLE_OF_A_NAME = 1, 2


class Method:
    """A method of a shared object."""

    __slots__ = ("_handle", "_name", "_only_caller")

    def __init__(self, handle: ObjectHandle, name: str) -> None:
        self._handle = handle
        self._name = name
        is_plain = len(handle.callers) == 1 and name not in handle.facts["first_parameters"]
        self._only_caller = handle.callers[0] if is_plain and handle.call_timeout is None else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if caller := self._only_caller:
            reply = caller.call(CALL, self._name, args, kwargs, None)
        else:
            caller, reply = self._handle.call(CALL, self._name, args, kwargs)
        return reply[1] if reply[0] == VALUE else outcome(caller, reply, self._handle.call_timeout)

    async def run_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls it, and waits on the event loop."""
        caller, reply = await self._handle.call_async(CALL, self._name, args, kwargs)
        return outcome(caller, reply, self._handle.call_timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (new_proxy(self._handle), self._name)

    def __repr__(self) -> str:
        return f"<method {self._name} of {new_proxy(self._handle)!r}>"


class _CoroutineMethod(Method):
    __slots__ = ()
    __call__ = Method.run_async


class SharedObject:
    """Has the methods and attributes of an object in the driver. Made by `nnburst.share`."""

    __module__ = "nnburst"  # Pickles then use the public name, which never moves.
    __nnburst_handle__: ObjectHandle

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name.endswith("__"):  # Libraries probe for these.
            raise AttributeError(f"a shared object has no attribute {name!r}")
        handle = self.__nnburst_handle__
        if name in handle.facts["methods"]:
            vars(self)[name] = method = _method(handle, name)
            return method
        caller, reply = handle.call(GET, name, (), {})
        return Method(handle, name) if reply[0] == METHOD else outcome(caller, reply, None)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(
            f"the attributes of a shared object are read-only; give it a method that sets {name!r}"
        )

    __delattr__ = __setattr__

    def __dir__(self) -> list[str]:
        return list(self.__nnburst_handle__.facts["names"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        release(self)

    def __reduce__(self) -> tuple[Any, ...]:
        handle = self.__nnburst_handle__
        specs = []
        for caller in handle.callers:
            caller.shared.check_open()
            specs.append(vars(caller.shared.spec) | {"source": tuple(caller.shared.spec.source)})
        settings = handle.is_stateful, handle.call_timeout, handle.facts
        is_name = handle.callers[0].shared.spec.followed
        version = _PICKLE_OF_A_NAME if is_name else _PICKLE_OF_A_FACTORY
        return SharedObject.__nnburst_unpickle__, (version, specs, *settings)

    @staticmethod
    def __nnburst_unpickle__(version: int, *state: Any) -> "SharedObject":
        if version > _PICKLE_OF_A_NAME:
            raise InvalidArgumentError("a later release of nnburst pickled this object; upgrade")
        plain, is_stateful, call_timeout, facts = state
        kind = hal.FollowedName if version == _PICKLE_OF_A_NAME else hal.PythonObject
        specs = [LoadSpec(**spec | {"source": kind(*spec["source"])}) for spec in plain]
        handle = ObjectHandle(specs, is_stateful, call_timeout)
        handle.facts = facts
        return new_proxy(handle)

    def __repr__(self) -> str:
        shared = self.__nnburst_handle__.callers[0].shared
        source = shared.spec.source
        assert isinstance(source, hal.PythonObject | hal.FollowedName)
        label = source.label if isinstance(source, hal.PythonObject) else source.name
        return f"<nnburst.SharedObject {label!r}{', released' if shared.closed else ''}>"


SharedObject.__nnburst_unpickle__.__module__ = "nnburst"


def release(shared: SharedObject) -> None:
    """Lets go of a shared object, as dropping the proxy does, and ends its running calls."""
    if not isinstance(shared, SharedObject):
        raise InvalidArgumentError(f"expected what share returns, not {type(shared).__name__}")
    shared.__nnburst_handle__.close()


def new_proxy(handle: ObjectHandle) -> SharedObject:
    special = tuple(name for name in handle.facts["methods"] if name.startswith("__"))
    proxy = _class_with(special)()
    vars(proxy)["__nnburst_handle__"] = handle
    return proxy


def _method(handle: ObjectHandle, name: str) -> Method:
    return (_CoroutineMethod if name in handle.facts["coroutines"] else Method)(handle, name)


@functools.cache
def _class_with(special: tuple[str, ...]) -> type[SharedObject]:
    """Python looks for special methods in the class, so each set of them has one."""

    def forwarding(name: str) -> property:
        def find(self: SharedObject) -> Method:
            found = vars(self)
            if name not in found:
                found[name] = _method(self.__nnburst_handle__, name)
            method: Method = found[name]
            return method

        return property(find)

    members = {name: forwarding(name) for name in special}
    return type("SharedObject", (SharedObject,), {"__module__": "nnburst", **members})
