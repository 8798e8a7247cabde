"""Makes `tests` one package of the hidden files and, behind them, the workspace's `tests/`."""

import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from types import ModuleType


class TestsPackage:
    """Left to Python, a visible folder with an `__init__.py` would hide a hidden one without."""

    def __init__(self, hidden: str, workspace: str) -> None:
        self.hidden, self.workspace = hidden, workspace

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "tests":
            return None
        if path is None:
            # The hidden files may have a `tests` of their own, further down.
            on_path = [f"{folder}/tests" for folder in sys.path]
            visible = (place for place in on_path if place.startswith(f"{self.workspace}/"))
            places = [*filter(self.is_hidden, on_path), self.hidden, *visible]
        else:
            places = [f"{folder}/{name.rpartition('.')[2]}" for folder in path]
        for place in filter(self.is_hidden, places):
            if os.path.isfile(init := f"{place}/__init__.py"):
                folders = list(filter(os.path.isdir, places))
                return spec_from_file_location(name, init, submodule_search_locations=folders)
            if os.path.isfile(f"{place}.py"):
                return None
        return self.bare_package(name, places)

    def bare_package(self, name: str, places: list[str]) -> ModuleSpec | None:
        folders = list(filter(os.path.isdir, places))
        if not any(map(self.is_hidden, folders)):
            return None
        sources = (f"{place}{end}" for place in places for end in ("/__init__.py", ".py"))
        spec = ModuleSpec(name, OnDemand(next(filter(os.path.isfile, sources), None)))
        spec.submodule_search_locations = folders
        return spec

    def is_hidden(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.hidden}/")


class OnDemand(Loader):
    """Runs a visible `__init__.py` only for a name that nothing else has."""

    def __init__(self, source: str | None) -> None:
        self.source = source

    def exec_module(self, module: ModuleType) -> None:
        def load(name: str) -> object:
            is_special = name.startswith("__") and name != "__all__"
            if is_special or not self.source or PathFinder.find_spec(name, module.__path__):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            del vars(module)["__getattr__"]
            module.__file__ = self.source
            with open(self.source, "rb") as file:
                exec(compile(file.read(), self.source, "exec"), vars(module))
            return getattr(module, name)

        vars(module)["__getattr__"] = load
