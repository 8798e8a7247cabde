"""Finds the files that a plugin needs: its own, those beside it that it imports, and its data."""

import ast
import os
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from envfarm.errors import InputError
from envfarm.inputs import unreadable
from envfarm.runs.rows import RUN

MOST_BYTES, MOST_FILES = 64 << 20, 10_000
# Every node has these.
OWN_PACKAGES = ("envfarm", "envfarm_graders", "envfarm_trainer")
_JOINERS = ("join", "joinpath", "with_name", "Path")
# A folder with one of these is a virtual environment or a run.
_NOT_DATA = ("pyvenv.cfg", RUN)


def gather(start: Path, root: Path) -> dict[Path, bytes]:
    """`start` is a file or a package. `root` is the folder that its imports are looked up in."""
    files: dict[Path, bytes] = {}
    seen, waiting, size = {start}, [start], 0
    while waiting:
        for file in _files_in(waiting.pop()):
            if file in files:
                continue
            try:
                size += file.stat().st_size
                if size > MOST_BYTES or len(files) == MOST_FILES:
                    raise InputError(
                        f"{start}: with {file}, it needs more than the {MOST_BYTES >> 20} MiB or"
                        f" {MOST_FILES:,} files that are sent to a node; install it on each"
                    )
                files[file] = file.read_bytes()
            except OSError as error:
                raise unreadable(file, error) from None
            if file.suffix == ".py":
                waiting += (new := set(_needs(file, files[file], root)) - seen)
                seen |= new
    return files


def find_module(name: str, root: Path) -> Path | None:
    """A top-level module's file, or a package's folder."""
    if name in OWN_PACKAGES or not (spec := PathFinder.find_spec(name, [str(root)])):
        return None
    return root / name if spec.submodule_search_locations is not None else Path(str(spec.origin))


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for folder, folders, names in os.walk(path):
        if any(name in names for name in _NOT_DATA):
            folders.clear()
            continue
        folders[:] = [name for name in folders if _is_plain(name)]
        files = (Path(folder, name) for name in names if _is_plain(name))
        yield from filter(Path.is_file, files)


def _is_plain(name: str) -> bool:
    """Keys are kept in hidden files."""
    return not name.startswith(".") and name != "__pycache__"


def _needs(file: Path, source: bytes, root: Path) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return
    yield from filter(None, (find_module(name, root) for name in set(_imports(nodes))))
    if b"__file__" not in source:
        return
    for name in set(_joined_names(nodes)):
        parts = Path(name).parts
        is_below = parts and not os.path.isabs(name) and all(map(_is_plain, parts))
        if is_below and (os.path.isfile(path := file.parent / name) or os.path.isdir(path)):
            yield path


def _imports(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _joined_names(nodes: list[ast.AST]) -> Iterator[str]:
    """The text in `folder / "name"`, `os.path.join(folder, "name")` and their like."""
    for node in nodes:
        match node:
            case ast.BinOp(op=ast.Div(), right=right):
                parts = [right]
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)) if name in _JOINERS:
                parts = node.args
            case _:
                continue
        for part in parts:
            match part:
                case ast.Constant(value=str(text)):
                    yield text
                case ast.JoinedStr(values=[ast.Constant(value=str(text)), *_]):
                    yield text.rpartition("/")[0]
