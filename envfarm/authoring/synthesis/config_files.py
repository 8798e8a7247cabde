"""Parses a repository's TOML and INI files."""

import configparser
import tomllib
from typing import Any

from envfarm.errors import InputError
from envfarm.files import Tree


def text_of(files: Tree, path: str) -> str:
    """Empty if there is no such file."""
    data = files[path].data if path in files else b""
    return data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def table(files: Tree, path: str, *keys: str) -> dict[str, Any]:
    """The table or section at `keys`, which is empty if the file lacks it."""
    found: Any = _parse(files, path)
    for key in keys:
        found = found.get(key, {})
        if not isinstance(found, dict):
            raise InputError(f"{path}: {'.'.join(keys)}: should be a table")
    return dict(found)


def _parse(files: Tree, path: str) -> dict[str, Any]:
    try:
        if path.endswith(".toml"):
            return tomllib.loads(text_of(files, path))
        parser = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True)
        parser.read_string(text_of(files, path), path)
        return {name: {k: v or "" for k, v in parser[name].items()} for name in parser.sections()}
    except (tomllib.TOMLDecodeError, configparser.Error, RecursionError) as error:
        raise InputError(f"{path}: cannot be parsed: {' '.join(str(error).split())}") from None
