"""Has this process find the modules and files that the caller would, and notes what it imports."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import cache_from_source, spec_from_file_location
from types import ModuleType

import numpy

from nnburst_shared.objects import children, scripts
from nnburst_shared.objects.environments import OWN_PACKAGES
from nnburst_shared.objects.reads import ModulesFound
from nnburst_shared.objects.surroundings import PYTHON, Surroundings
from nnburst_shared.system.paths import is_installed, module_files

from ...control import CALLERS_PYTHONPATH


def adopt(surroundings: Surroundings, depends_on: Callable[[str], None]) -> set[str]:
    """`depends_on` is told of each file before it is read. Returns the names that are sought."""
    path, has_own_packages = surroundings.path, surroundings.has_own_packages
    at = surroundings.packages_at if has_own_packages else len(path)
    sys.path[:] = dict.fromkeys([*path[:at], *sys.path, *path[at:]])
    sys.argv[1:] = []
    if given := os.environ.pop(CALLERS_PYTHONPATH, ""):
        os.environ["PYTHONPATH"] = given
    else:
        os.environ.pop("PYTHONPATH", None)
    scripts.stand_in_for_main()
    children.send_scripts_by_value()
    for name, file in surroundings.modules.items():
        # The worker may have imported the standard library's module of that name.
        if (
            name in sys.stdlib_module_names
            and getattr(sys.modules.get(name), "__file__", 0) != file
        ):
            sys.modules.pop(name, None)
    depends_on(numpy.__file__)
    sys.meta_path.insert(0, finder := _Finder(surroundings, depends_on))
    return finder.sought


def modules_found(surroundings: Surroundings, sought: set[str]) -> ModulesFound:
    names = frozenset(name for name in (*sought, *sys.modules) if "." not in name)
    on_path = surroundings._replace(modules={}).locate(names)
    found = module_files() | on_path | surroundings.modules
    files = {name: file for name, file in found.items() if name in names}
    return ModulesFound(names, files, frozenset(on_path))


class _Finder:
    def __init__(self, surroundings: Surroundings, depends_on: Callable[[str], None]) -> None:
        self.sought: set[str] = set()
        self._has_own_packages = surroundings.has_own_packages
        # An extension that was compiled for the caller's Python could crash another.
        tag = f".cpython-{surroundings.python.replace('.', '')}-"
        modules, is_same = surroundings.modules.items(), surroundings.python == PYTHON
        self._own_modules = {name: file for name, file in modules if is_same or tag not in file}
        self._depends_on = depends_on

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        self.sought.add(name)
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            finder.find_spec(name, path, target)
            for finder in others
            if hasattr(finder, "find_spec")
        )
        spec = self._as_the_caller_has_it(name, next(filter(None, specs), None))
        package = name.partition(".")[0]
        if spec and spec.has_location and spec.origin and package not in OWN_PACKAGES:
            is_own = not is_installed(spec.origin)
            # An upgrade replaces a package's first file too.
            if is_own or (name == package and name not in sys.stdlib_module_names):
                self._depends_on(spec.origin)
            if is_own and type(spec.loader) is SourceFileLoader:
                spec.loader = _FreshLoader(name, spec.origin)
        return spec

    def _as_the_caller_has_it(self, name: str, found: ModuleSpec | None) -> ModuleSpec | None:
        if self._has_own_packages and found and is_installed(found.origin or ""):
            return found  # Even if the caller has an editable copy of that package.
        file = self._own_modules.get(name)
        if file and not (found and found.origin == file):
            return spec_from_file_location(name, file) or found
        if found or not any(module.startswith(f"{name}.") for module in self._own_modules):
            return found
        return ModuleSpec(name, None, is_package=True)


class _FreshLoader(SourceFileLoader):
    """Python trusts its bytecode if the source has the same size, and the same whole second."""

    def get_data(self, path: str) -> bytes:
        is_bytecode = path == cache_from_source(self.path)
        if is_bytecode and os.stat(path).st_mtime_ns <= os.stat(self.path).st_ctime_ns:
            raise OSError("the bytecode may be older than the source")
        return super().get_data(path)
