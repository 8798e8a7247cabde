"""Reads the files of a foreign task's folder, and none outside it."""

import posixpath
from pathlib import Path
from typing import Any

import yaml
from pathspec import GitIgnoreSpec

from envfarm.errors import InputError
from envfarm.files import File, Tree
from envfarm.formats.trees import leaves, read_tree
from envfarm.inputs import read_text

_IGNORE = ".harborignore"
# Aliases let a short file stand for a tree of any size.
_MOST_YAML_NODES = 100_000


def inside(path: Path, folder: Path) -> Path:
    if leaves(path, folder):
        raise InputError(f"{path}: leads out of the task's folder; copy it in")
    return path


def read_script(path: Path, folder: Path) -> File:
    return File(data=read_text(inside(path, folder)).encode(), mode=0o755)


def read_yaml(path: Path, folder: Path) -> Any:
    try:
        document = yaml.safe_load(read_text(inside(path, folder)))
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    pending, room = [document], _MOST_YAML_NODES
    while pending:
        if isinstance(node := pending.pop(), dict | list | tuple):
            pending += node.values() if isinstance(node, dict) else node
            if (room := room - len(node)) < 0:
                raise InputError(f"{path}: over the limit of {_MOST_YAML_NODES} values")
    return document


def read_unignored(root: Path, folder: Path) -> Tree:
    """As with git, each ignore file rules its own folder, and a deeper one wins."""
    tree = read_tree(root, folder)
    ignores = sorted((path for path in tree if posixpath.basename(path) == _IGNORE), key=len)
    rules = {path.removesuffix(_IGNORE): _read_rules(root / path) for path in ignores}

    def is_kept(path: str) -> bool:
        verdicts = [
            spec.check_file(path.removeprefix(base)).include
            for base, spec in rules.items()
            if path.startswith(base)
        ]
        return not next((v for v in reversed(verdicts) if v is not None), False)

    return {path: file for path, file in tree.items() if path not in ignores and is_kept(path)}


def _read_rules(path: Path) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(read_text(path).splitlines())
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
