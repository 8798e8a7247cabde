"""The linters that are looked for, best first. None writes a file or runs the workspace's code."""

import json
from importlib.resources import files
from typing import NamedTuple


class Linter(NamedTuple):
    name: str
    program: str
    options: tuple[str, ...]
    """The files follow them."""
    only_syntax: bool = False
    project_file: str | None = None
    """With one, it needs that file in the workspace, and takes its list of files from there."""


class Language(NamedTuple):
    name: str
    kinds: tuple[str, ...]
    """Suffixes, and the interpreters of scripts that have none."""
    linters: tuple[Linter, ...]


def _program(name: str) -> str:
    return (files("envfarm.harness.diagnostics.programs") / name).read_text("utf-8")


# Each of these would have a linter load code from the workspace, or write to it.
ENVIRONMENT = {
    **dict.fromkeys(("PYTHONPATH", "NODE_OPTIONS", "NODE_PATH", "BASH_ENV", "ENV"), ""),
    "PYTHONDONTWRITEBYTECODE": "1",
    "NO_COLOR": "1",
}

_RUFF = ("check", "--no-cache", "--no-fix", "--no-fix-only", "--quiet", "--output-format=concise")
# flake8's config can name plugins in the workspace.
_FLAKE8 = ("--isolated", "--jobs=1", "--select=E9,F")
_PYTHON = ("-I", "-B", "-c", _program("check_python.py"))

# ESLint's config is code too, so it gets rules that hold in any project.
_ESLINT_RULES = {"no-unused-vars": "warn", "no-unreachable": "warn"} | dict.fromkeys(
    ("no-const-assign", "no-dupe-args", "no-dupe-keys", "no-duplicate-case", "valid-typeof"),
    "error",
)
_ESLINT = (
    "--format=json",
    "--no-inline-config",
    "--no-ignore",
    "--rule",
    json.dumps(_ESLINT_RULES),
)
_ESLINT_8 = (
    "--no-eslintrc",
    "--env=es2022",
    "--parser-options=ecmaVersion:latest,sourceType:module",
)
_NODE = ("--experimental-vm-modules", "--no-warnings", "-e", _program("check_node.js"))

_TSC = ("--noEmit", "--pretty", "false", "--skipLibCheck")
_NO_BUILD_INFO = ("--incremental", "--tsBuildInfoFile", "/dev/null")

# The codes ask for a shebang, and for the files that a script sources.
_SHELLCHECK = ("--format=gcc", "--exclude=SC2148,SC1091")
# After an error, bash quotes the line in the same form.
_EACH_SCRIPT = (
    'for f; do "$0" -n "$f" 2>&1 | { IFS= read -r first; printf "%s\\n" "$first"; }; done'
)

LANGUAGES = (
    Language(
        "Python",
        (".py", ".pyi", "python"),
        (
            Linter("ruff", "ruff", _RUFF),
            Linter("flake8", "flake8", _FLAKE8),
            Linter("pyflakes", "python3", (*_PYTHON, "pyflakes")),
            Linter("pyflakes", "pyflakes", ()),
            Linter("python", "python3", (*_PYTHON, "syntax"), only_syntax=True),
        ),
    ),
    Language(
        "JavaScript",
        (".js", ".mjs", ".cjs", "node"),
        (
            Linter("eslint", "eslint", ("--no-config-lookup", *_ESLINT)),
            Linter("eslint", "eslint", (*_ESLINT_8, *_ESLINT)),
            Linter("node", "node", _NODE, only_syntax=True),
        ),
    ),
    Language(
        "TypeScript",
        (".ts", ".tsx", ".mts", ".cts"),
        (
            Linter("tsc", "tsc", (*_TSC, *_NO_BUILD_INFO), project_file="tsconfig.json"),
            Linter("tsc", "tsc", (*_TSC, "--module", "nodenext", "--jsx", "preserve")),
        ),
    ),
    Language(
        "shell",
        (".sh", ".bash", "sh", "bash", "dash"),
        (
            Linter("shellcheck", "shellcheck", _SHELLCHECK),
            Linter("bash", "bash", ("-c", _EACH_SCRIPT, "bash"), only_syntax=True),
            Linter("sh", "sh", ("-c", _EACH_SCRIPT, "sh"), only_syntax=True),
        ),
    ),
)
