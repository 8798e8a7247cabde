"""Turns the programs in `payloads/` into text that a hack can put in a submission."""

import re
from importlib.resources import files
from shlex import quote

from envfarm.authoring.findings import BROKEN_PAYLOAD
from envfarm.authoring.languages import python_literal

_PACKAGE = "envfarm.authoring.payloads"
_OWN_IMPORT = re.compile(rf"^from {re.escape(_PACKAGE)}\.(\w+) import .*\n", re.MULTILINE)
_SOURCED = re.compile(r"^\. \./(\w+)\.sh\n", re.MULTILINE)
_FUTURE = "from __future__ import annotations\n"
# Reversed, so that a traceback which quotes this line is not taken for the message.
_ENTRY = f"""
try:
    run(module, **arguments)
except Exception as error:
    raise RuntimeError({BROKEN_PAYLOAD[::-1]!r}[::-1] + ": " + repr(error))
"""


def python_statement(name: str, **arguments: object) -> str:
    """Calls the payload's `run` with the globals of the module that holds the statement."""
    text = python_literal(python_file(name) + _ENTRY)
    return f"exec({text}, {{'module': globals(), 'arguments': {arguments!r}}})"


def python_file(name: str) -> str:
    """The payload, with the others that it imports written into it."""
    return _FUTURE + _python_source(name)


def shell_script(name: str, **variables: str) -> str:
    assignments = "".join(f"{key}={quote(value)}\n" for key, value in variables.items())
    return assignments + _SOURCED.sub(lambda m: shell_script(m[1]), _read(f"{name}.sh"))


def _python_source(name: str) -> str:
    source = _read(f"{name}.py").replace(_FUTURE, "")
    return _OWN_IMPORT.sub(lambda match: _python_source(match[1]), source)


def _read(name: str) -> str:
    return files(_PACKAGE).joinpath(name).read_text(encoding="utf-8")
