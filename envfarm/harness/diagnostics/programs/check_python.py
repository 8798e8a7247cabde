"""Prints the problems in Python files. The first argument is `pyflakes` or `syntax`.

pyflakes' own report has no severity, no name for a problem, and columns that count bytes.
"""

import ast
import importlib.util
import os
import sys
import warnings

ERRORS = ("UndefinedName", "UndefinedLocal", "UndefinedExport")


def report(path: str, line: int, column: int, severity: str, message: str, code: str) -> None:
    text = "{}:{}:{}: {}: {} [{}]\n".format(path, line, column, severity, message, code)  # noqa: UP032
    sys.stdout.buffer.write(text.encode("utf-8", "replace"))
    sys.stdout.buffer.flush()


def check(path: str, with_pyflakes: bool) -> None:
    with open(path, "rb") as file:
        data = file.read()
    try:
        source = importlib.util.decode_source(data)
    except (SyntaxError, ValueError):
        # The compiler says where.
        compile(data, "", "exec", dont_inherit=True)
        source = data.decode("utf-8", "replace")
    # The compiler finds more than the parser does, such as a `return` outside a function.
    # Given the file's name, it would count a syntax error's column in the file's bytes.
    compile(source, "", "exec", dont_inherit=True)
    if not with_pyflakes:
        return
    lines = [*source.encode().splitlines(), b""]
    checker = importlib.import_module("pyflakes.checker").Checker(ast.parse(source), filename=path)
    for found in checker.messages:
        code = type(found).__name__
        before = lines[min(found.lineno, len(lines)) - 1][: found.col].decode("utf-8", "replace")
        severity = "error" if code in ERRORS else "warning"
        message = found.message % found.message_args
        report(path, found.lineno, len(before) + 1, severity, message, code)


def main() -> None:
    warnings.simplefilter("ignore")
    # An editable install puts the workspace on the path.
    inside = os.getcwd() + "/"
    sys.path[:] = [p for p in sys.path if "/lib/" in p or not (p + "/").startswith(inside)]
    with_pyflakes = sys.argv[1] == "pyflakes"
    if with_pyflakes:
        importlib.import_module("pyflakes.checker")
    for path in sys.argv[2:]:
        try:
            check(path, with_pyflakes)
        except SyntaxError as error:
            report(path, error.lineno or 1, error.offset or 1, "error", error.msg, "SyntaxError")
        except Exception as error:
            report(path, 1, 1, "error", "cannot be checked: " + str(error), type(error).__name__)


if __name__ == "__main__":
    main()
