"""Finds a plugin by its entry-point name, or as `module:attribute` or `file.py:attribute`."""

import hashlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from envfarm.errors import InputError
from envfarm.inputs import suggest

_FILE_MODULE = "_envfarm_plugin_"

elsewhere: dict[str, Callable[[], Any]] = {}
"""On a node of a cluster, how to load each reference whose code has come from the controller."""


@cache
def registered(group: str) -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=f"envfarm.{group}")}


def load(group: str, kind: str, name: str) -> Any:
    """`kind` is what messages call a member of the entry-point group `envfarm.<group>`."""
    if point := registered(group).get(name):
        return load_reference(point.value)
    if ":" in name:
        return load_reference(name)
    raise InputError(f"unknown {kind} '{name}'{suggest(name, registered(group))}")


def name_of(group: str, plugin: type) -> str:
    """What `load` takes to find this class again."""
    if not plugin.__qualname__.isidentifier():
        raise ValueError(f"{plugin.__name__} should be defined at the top level of a module")
    source = plugin.__module__
    file = getattr(sys.modules.get(source), "__file__", None) or ""
    if file.endswith(".py") and source.startswith(("__main__", _FILE_MODULE)):
        source = os.path.abspath(file)
    names = (name for name, point in registered(group).items() if _is_named_by(point, plugin))
    return next(names, f"{source}:{plugin.__name__}")


def _is_named_by(point: EntryPoint, plugin: type) -> bool:
    """Imports nothing: a class that exists has had its package imported."""
    return getattr(sys.modules.get(point.module), point.attr, None) is plugin


def anchored(name: str, base: Path) -> str:
    """Makes a plugin that is named as `file.py:attribute` relative to `base`."""
    return os.path.abspath(base / name) if is_file_reference(name) else name


def is_file_reference(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py")


def is_importable(source: str) -> bool:
    if any(reference.startswith(f"{source}:") for reference in elsewhere):
        return True
    package = source.partition(".")[0]
    return source.endswith(".py") or (package.isidentifier() and find_spec(package) is not None)


def load_reference(reference: str) -> Any:
    if reference in elsewhere:
        return elsewhere[reference]()
    source, _, attribute = reference.rpartition(":")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else import_module(source)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot import {source}: {describe_crash(error)}") from None
    if not hasattr(module, attribute):
        public = (name for name in vars(module) if not name.startswith("_"))
        raise InputError(f"{source} has no '{attribute}'{suggest(attribute, public)}")
    return getattr(module, attribute)


def describe_crash(error: BaseException) -> str:
    """An exception from users' code on one line, with the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    located = frames and not isinstance(error, ImportError | SyntaxError)
    place = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if located else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{place}"


@contextmanager
def forgetting_files() -> Iterator[None]:
    """Files that are first imported in the block are read afresh after it."""
    modules, folders = set(sys.modules), set(sys.path)
    try:
        yield
    finally:
        for name in set(sys.modules) - modules:
            if name.startswith(_FILE_MODULE):
                folder = str(Path(sys.modules.pop(name).__file__ or "").resolve().parent)
                if folder not in folders and folder in sys.path:
                    sys.path.remove(folder)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    # To import the running script again would run all of it again.
    main = sys.modules["__main__"]
    if (script := getattr(main, "__file__", None)) and Path(script).resolve() == path.resolve():
        return main
    name = f"{_FILE_MODULE}{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec and spec.loader
        # As for a script, the files beside it can be imported.
        if (folder := str(path.resolve().parent)) not in sys.path:
            sys.path.append(folder)
        # Dataclasses and pydantic look the module up while it is still running.
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
