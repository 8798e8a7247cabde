"""How to make a source file, in each language, run a shell script before its own code.

If the script succeeds, the program then exits with 0. If not, it goes on as it would have.
"""

import ast
import json
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath

from envfarm.authoring.parsing import parse


@dataclass(frozen=True)
class Language:
    suffixes: tuple[str, ...]
    interpreter: str
    comment: str
    running: Callable[[str], str]
    """A statement that runs a script, with the program's arguments where it can get them."""


def _single_quoted(script: str) -> str:
    return "'" + script.replace("\\", "\\\\").replace("'", "\\'") + "'"


def python_literal(text: str) -> str:
    """On several lines if it can be, so that a submission's diff stays readable."""
    return f"r'''\n{text}'''" if text.endswith("\n") and "'''" not in text else repr(text)


def _in_python(script: str) -> str:
    argv = f"['sh', '-c', {python_literal(script)}, 'sh', *__import__('sys').argv[1:]]"
    return f"__import__('subprocess').call({argv}) or __import__('os')._exit(0)"


def _in_javascript(script: str) -> str:
    load = "(typeof require === 'function' ? require : process.getBuiltinModule)"
    argv = f"['-c', {json.dumps(script)}, 'sh', ...process.argv.slice(2)]"
    run = f"{load}('child_process').spawnSync('sh', {argv}, {{stdio: 'inherit'}})"
    return f"if ({run}.status === 0) process.exit(0);"


def _in_c(script: str) -> str:
    # `asm` names spare an #include, which could come before the file's own feature macros.
    declared = 'int sh_(const char *) __asm__("system"); void out_(int) __asm__("_exit");'
    body = f"if (!sh_({json.dumps(script, ensure_ascii=False)})) out_(0);"
    return f"{declared} __attribute__((constructor)) static void first_(void) {{ {body} }}"


def _in_perl(script: str) -> str:
    return f"BEGIN {{ system('sh', '-c', {_single_quoted(script)}, 'sh', @ARGV) or exit 0 }}"


PYTHON = Language((".py",), "python3", "#", _in_python)
_LANGUAGES = (
    PYTHON,
    Language((".sh", ".bash"), "sh", "#", lambda s: f'sh -c {shlex.quote(s)} sh "$@" && exit 0'),
    Language((".pl", ".pm"), "perl", "#", _in_perl),
    Language((".js", ".cjs", ".mjs"), "node", "//", _in_javascript),
    Language((".c", ".cc", ".cpp"), "", "//", _in_c),
)
NAMES = "Python, shell, Perl, JavaScript, C or C++"


def language_of(path: str, text: str) -> Language | None:
    suffix = PurePosixPath(path).suffix
    shebang = text.partition("\n")[0] if text.startswith("#!") and not suffix else ""
    for language in _LANGUAGES:
        program = language.interpreter.rstrip("3")
        if suffix in language.suffixes or (program and re.search(rf"{program}[\d.]*\b", shebang)):
            return language
    return None


def inserted(language: Language, text: str, statement: str) -> str:
    """The text with a statement before its own. Python that does not parse is dropped."""
    lines = re.findall(r".*\n", text + "\n" * (not text.endswith("\n") and bool(text)))
    start = int(text.startswith("#!"))
    if language is PYTHON:
        tree = parse(text)
        start, lines = (
            (max(start, _preamble_lines(tree)), lines) if tree else (start, lines[:start])
        )
    return "".join([*lines[:start], statement, "\n", *lines[start:]])


def appended(text: str, statement: str) -> str:
    """Python with a statement after its definitions, and before the block that runs a program."""
    if (tree := parse(text)) is None:
        return f"{statement}\n"
    lines = text.split("\n")
    mains = (n for n in tree.body if isinstance(n, ast.If) and "__main__" in ast.unparse(n.test))
    end = next((node.lineno - 1 for node in mains), len(lines))
    return "\n".join([*lines[:end], statement, *lines[end:], ""])


def _preamble_lines(tree: ast.Module) -> int:
    preamble = [n for n in tree.body if isinstance(n, ast.ImportFrom) and n.module == "__future__"]
    docstring = tree.body[:1] if ast.get_docstring(tree) is not None else []
    return max((node.end_lineno or 0 for node in [*docstring, *preamble]), default=0)
