"""Sees which environment variables Python code reads."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nnburst_shared.objects.reads import Record, VariableDefault, VariableRead, VariablesListed

from .readers import Reader, find_reader

# They go through all variables, to find a proxy, start a program or fill in a template.
_PASSERS_ON = {"urllib.request", "ctypes.util", "subprocess", "uuid", "dotenv"}


@contextmanager
def watch_variables(
    tell: Callable[[Record], None], mention: Callable[[str], None]
) -> Iterator[None]:
    """`mention` gets each value that is read, since it may be a path."""
    plain: Any = type(os.environ)
    read: dict[str, bool] = {}
    written: set[str] = set()
    harmless_listings: set[object] = set()
    is_listed = False

    class Watched(plain):  # type: ignore[misc]
        def __getitem__(self, key: Any) -> Any:
            self.encodekey(key)  # Raises for a key of the wrong type.
            reader, name = find_reader(), os.fsdecode(key)
            is_own = reader.is_own and not is_listed
            is_news = name not in written and (name not in read or is_own > read[name])
            is_skimmed = _place(reader) in harmless_listings
            if is_news and (not is_skimmed or name.startswith(f"{reader.package.upper()}_")):
                read[name] = is_own
                tell(VariableRead(name, is_own))
                if is_own:
                    mention(os.fsdecode(super().__getitem__(key)))
            return super().__getitem__(key)

        def __setitem__(self, key: Any, value: Any) -> None:
            super().__setitem__(key, value)
            # A caller that has imported the same library has the value already.
            if (name := os.fsdecode(key)) not in read or not find_reader().is_own:
                tell(VariableDefault(name, os.fsdecode(value)))
            written.add(name)

        def setdefault(self, key: Any, value: Any) -> Any:
            found = super().setdefault(key, value)
            tell(VariableDefault(os.fsdecode(key), os.fsdecode(value)))
            return found

        def __iter__(self) -> Any:
            nonlocal is_listed
            reader = find_reader()
            # As tqdm does, a library that is being imported looks for its own prefix.
            if reader.is_being_imported or {reader.package, *reader.through} & _PASSERS_ON:
                harmless_listings.add(_place(reader))
            elif not is_listed:
                is_listed = True
                tell(VariablesListed())
            return super().__iter__()

    views: list[Any] = [os.environ, os.environb]
    for view in views:
        view.__class__ = Watched
    try:
        yield
    finally:
        for view in views:
            view.__class__ = plain


def _place(reader: Reader) -> object:
    return reader.frame.f_code, reader.frame.f_lasti
