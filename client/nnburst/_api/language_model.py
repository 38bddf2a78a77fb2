"""`language_model`."""

import os
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nnburst_shared.contract.errors import InvalidArgumentError

from .share import share

_HOST = "nnburst._language.hosted:load"
_IMPORT_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


def language_model(
    model: str | os.PathLike[str] | Callable[..., Any],
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    dtype: Any = None,
    device: Any = None,
    cache_tokens: int | None = None,
    **keywords: Any,
) -> Any:
    """Shares a causal model of transformers, and returns a proxy with `generate` and `stream`.

    `model` is a name on the Hugging Face Hub, a folder, or a factory that returns a model and its
    tokenizer. `args` and `kwargs` go to the factory, or else to `from_pretrained`. `cache_tokens`
    is how many tokens all running requests may hold together. Other keywords are those of `share`.
    """
    if cache_tokens is not None and (type(cache_tokens) is not int or cache_tokens < 2):
        raise InvalidArgumentError(f"cache_tokens must be an int above 1, not {cache_tokens!r}")
    if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping | None):
        raise InvalidArgumentError("args is a list and kwargs a dict, as in args=['a name']")
    if keywords.get("batched"):
        raise InvalidArgumentError("a language model batches by itself; leave out `batched`")
    if keywords.get("cuda_graphs"):
        raise InvalidArgumentError(
            "a language model captures its own graphs; leave out cuda_graphs"
        )
    source, label = _source(model)
    settings = {
        "dtype": None if dtype is None else str(dtype).removeprefix("torch."),
        "device": None if device is None else str(device),
        "cache_tokens": cache_tokens,
    }
    keywords = {"concurrency": 256, "stateful": False} | keywords
    arguments = source, tuple(args), dict(kwargs or {})
    return share(_Imported(_HOST, label), args=arguments, kwargs=settings, **keywords)


def _source(model: object) -> tuple[object, str]:
    """What the worker loads, and its name in `nnburst status`."""
    if callable(model):
        return model, getattr(model, "__qualname__", type(model).__qualname__)
    if not isinstance(model, str | os.PathLike) or not model:
        raise InvalidArgumentError(f"a model is a name, a folder or a factory, not {model!r:.200}")
    name = os.fsdecode(model)
    if not _IMPORT_NAME.fullmatch(name) or os.path.isdir(name):
        return name, name
    if not name.startswith("__main__:"):
        return _Imported(name, name), name
    try:
        return _source(pkgutil.resolve_name(name))
    except AttributeError as error:
        raise InvalidArgumentError(str(error)) from None


class _Imported:
    """Unpickles as the function that it names, so that only the worker imports its module."""

    def __init__(self, name: str, label: str) -> None:
        self._name = name
        self.__module__, self.__qualname__ = "language_model", label  # `share` labels by these.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return pkgutil.resolve_name(self._name)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)
