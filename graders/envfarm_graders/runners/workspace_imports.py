"""Makes the workspace importable in a test run, without letting it shadow anything."""

import builtins
import contextlib
import opcode
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import FrameType, ModuleType

ALIAS = "_workspace"


class WorkspaceImports:
    """Keeps the workspace's folders behind all others, wherever a config puts them on the path.

    So a planted `sqlite3.py` shadows nothing. The modules that the task itself names are the
    exception: its `calendar.py` wins over the standard one, even if pytest has loaded that.
    """

    def __init__(self, roots: list[str], own_modules: list[str], helpers: list[str]) -> None:
        self.roots, self.workspace = roots, f"{roots[0]}/"
        self.own, self.helpers = set(own_modules), helpers
        # A virtual environment may lie inside the workspace.
        self.libraries = tuple(folder for folder in sys.path if folder not in roots)
        self.clashes = {name for name in own_modules if name in sys.modules or find_spec(name)}

    def install(self) -> None:
        sys.path.extend(self.roots)
        sys.meta_path.insert(0, self)
        if self.clashes:
            for name in [name for name in sys.modules if name.partition(".")[0] in self.clashes]:
                del sys.modules[name]
        shared = {name for name in self.helpers if PathFinder.find_spec(name, self.roots)}
        if shared := {name for name in shared if not PathFinder.find_spec(name, self.libraries)}:
            self.keep_apart(shared)

    def holds(self, path: object) -> bool:
        if not isinstance(path, str) or path in self.libraries:
            return False
        return f"{os.path.abspath(path)}/".startswith(self.workspace)

    @contextlib.contextmanager
    def off_the_path(self) -> Iterator[None]:
        path = list(sys.path)
        sys.path[:] = [folder for folder in path if not self.holds(folder)]
        try:
            yield
        finally:
            sys.path[:] = path

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in self.clashes:
            if spec := PathFinder.find_spec(name, self.roots):
                return spec
        elif path or name in self.own or not self.has(name):
            return None
        elif spec := self.find_elsewhere(name):
            # A mere folder gives way to a module of its name, as it does in Python.
            return spec if spec.origin else None
        elif not self.is_asked_for_by_a_library():
            return None
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def has(self, name: str) -> bool:
        folders = list(filter(self.holds, sys.path))
        return name not in sys.builtin_module_names and bool(PathFinder.find_spec(name, folders))

    def find_elsewhere(self, name: str) -> ModuleSpec | None:
        """Asks every finder up to Python's own, as pytest's must rewrite a test's assertions."""
        folders = [folder for folder in sys.path if not self.holds(folder)]
        finders = sys.meta_path[sys.meta_path.index(self) + 1 : sys.meta_path.index(PathFinder) + 1]
        specs = (finder.find_spec(name, folders, None) for finder in finders)
        return next(filter(None, specs), None)

    def is_asked_for_by_a_library(self) -> bool:
        """Libraries try modules that may be absent, such as `msvcrt`. That must run nothing."""
        frame: FrameType | None = sys._getframe()
        while frame and (
            frame.f_globals is globals() or frame.f_code.co_filename.startswith("<frozen importlib")
        ):
            frame = frame.f_back
        if not (frame and frame.f_code.co_filename.startswith(("<frozen", *self.libraries))):
            return False
        return frame.f_code.co_code[frame.f_lasti] == opcode.opmap["IMPORT_NAME"]

    def keep_apart(self, shared: set[str]) -> None:
        """Gives the workspace's `import utils` its own module, though a hidden one has the name.

        The hidden one keeps the name, so that nothing which loads it by a string is misled.
        """
        spec = ModuleSpec(ALIAS, None, is_package=True)
        spec.submodule_search_locations = list(self.roots)
        sys.modules[ALIAS] = module_from_spec(spec)
        plain = builtins.__import__

        def by_side(
            name: str,
            globals: Mapping[str, object] | None = None,
            locals: Mapping[str, object] | None = None,
            fromlist: Sequence[str] | None = (),
            level: int = 0,
        ) -> ModuleType:
            top = name.partition(".")[0]
            if level or top not in shared or not self.holds((globals or {}).get("__file__")):
                return plain(name, globals, locals, fromlist or (), level)
            module = plain(f"{ALIAS}.{name}", globals, locals, fromlist or ())
            return module if fromlist else sys.modules[f"{ALIAS}.{top}"]

        builtins.__import__ = by_side
