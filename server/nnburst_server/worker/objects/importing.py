"""Has this process find the modules and files that the caller would, and notes what it imports."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import cache_from_source, spec_from_file_location
from types import ModuleType

from nnburst_shared.objects.recipe import Surroundings
from nnburst_shared.system.paths import is_installed

_worker_main: list[ModuleType] = []


def adopt(
    surroundings: Surroundings, depends_on: Callable[[str], None]
) -> Callable[[ModuleType | None], None]:
    """Returns a function that notes one more module."""
    os.chdir(surroundings.directory)
    sys.path[:] = dict.fromkeys([*surroundings.path, *sys.path])
    sys.argv[1:] = []
    # The object's own child processes must not run the worker's script again.
    _worker_main.append(sys.modules["__main__"])
    sys.modules["__main__"] = ModuleType("__main__")
    sys.meta_path.insert(0, _Finder(surroundings.modules, depends_on))

    def note(module: ModuleType | None) -> None:
        if path := getattr(module, "__file__", None):
            depends_on(path)

    return note


class _Finder:
    def __init__(self, own_modules: Mapping[str, str], depends_on: Callable[[str], None]) -> None:
        self._own_modules = own_modules
        self._depends_on = depends_on

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            finder.find_spec(name, path, target)
            for finder in others
            if hasattr(finder, "find_spec")
        )
        spec = next(filter(None, specs), None) or self._as_the_caller_has_it(name)
        if spec and spec.has_location and spec.origin:
            is_own = not is_installed(spec.origin)
            if is_own or "." not in name:  # An upgrade replaces a package's first file too.
                self._depends_on(spec.origin)
            if is_own and type(spec.loader) is SourceFileLoader:
                spec.loader = _FreshLoader(name, spec.origin)
        return spec

    def _as_the_caller_has_it(self, name: str) -> ModuleSpec | None:
        if file := self._own_modules.get(name):
            return spec_from_file_location(name, file)
        return ModuleSpec(name, None, is_package=True) if self._is_parent(name) else None

    def _is_parent(self, name: str) -> bool:
        return any(module.startswith(f"{name}.") for module in self._own_modules)


class _FreshLoader(SourceFileLoader):
    """Python trusts its bytecode if the source has the same size, and the same whole second."""

    def get_data(self, path: str) -> bytes:
        is_bytecode = path == cache_from_source(self.path)
        if is_bytecode and os.stat(path).st_mtime_ns <= os.stat(self.path).st_ctime_ns:
            raise OSError("the bytecode may be older than the source")
        return super().get_data(path)
