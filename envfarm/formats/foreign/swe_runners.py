"""How each repository's tests are run, and in what form they report."""

import re
import shlex
from typing import NamedTuple

from envfarm.formats.foreign.swe_rows import Row

START, END = ">>>>> Start Test Output", ">>>>> End Test Output"

# Like `python -m pytest`, but a module in the workspace cannot stand in for pytest.
_PYTEST = """python3 -c 'import os, sys
sys.path[:] = filter(None, sys.path)
try: import pytest
except ImportError as error: print(error); sys.exit(127)
sys.path.insert(0, os.getcwd())
sys.exit(pytest.main())' -rA --color=no"""
_DJANGO = "./tests/runtests.py --verbosity 2"
_SYMPY = "PYTHONWARNINGS=ignore::UserWarning,ignore::SyntaxWarning bin/test -C --verbose"
_UTF8 = "export LANG=en_US.UTF-8 LC_ALL=en_US.UTF-8 LANGUAGE=en_US:en PYTHONIOENCODING=utf8"
_MAKE_LOCALE = "sed -i '/en_US.UTF-8/s/^# //' /etc/locale.gen && locale-gen"
_DATA = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_PLAIN_PYTEST = frozenset(
    """astropy/astropy marshmallow-code/marshmallow matplotlib/matplotlib mwaskom/seaborn
    pallets/flask psf/requests pvlib/pvlib-python pydata/xarray pydicom/pydicom pylint-dev/astroid
    pylint-dev/pylint pytest-dev/pytest pyvista/pyvista scikit-learn/scikit-learn
    sqlfluff/sqlfluff""".split()  # noqa: SIM905
)
_PYTEST_PARSERS = """pytest pytest_options pytest_v2 astroid astropy flask marshmallow matplotlib
    pvlib pydicom pylint pyvista requests scikit seaborn sphinx sqlfluff xarray"""
_PARSERS = dict.fromkeys(_PYTEST_PARSERS.split(), "pytest")
_PARSERS |= {"django": "unittest", "unittest": "unittest", "sympy": "sympy"}
_LOGS = {"django/django": "unittest", "sympy/sympy": "sympy"}
_SMITH_PYTEST = "--disable-warnings --color=no --tb=short -rA --verbose"
_TORNADO_MODULE = re.compile(r"\((tornado\.test\.\w+)")


class Runner(NamedTuple):
    command: str
    log: str = "pytest"
    prepare: str = ""


def log_of(row: Row, otherwise: str) -> str:
    if not row.log_parser:
        return otherwise
    if log := _PARSERS.get(row.log_parser.removeprefix("parse_log_")):
        return log
    supported = "only those of pytest, Django and SymPy"
    raise ValueError(f"log_parser: envfarm does not support {row.log_parser[:80]!r}, {supported}")


def usual_log(row: Row) -> str:
    """For a row that brings its own command."""
    if not row.log_parser and row.repo not in _LOGS:
        _require_pytest_ids(row)
    return log_of(row, _LOGS.get(row.repo, "pytest"))


def listed_files(names: list[str]) -> list[str]:
    """The files that hold these tests."""
    # Under `-c /dev/null`, pytest names files as seen from /dev.
    files = {name.partition("::")[0].removeprefix("../dev/") for name in names if "::" in name}
    return sorted(files)


def smith_files(row: Row, names: list[str]) -> list[str]:
    if row.instance_id.startswith("un33k__python-slugify."):
        return ["test.py"]
    if row.instance_id.startswith("tornadoweb__tornado."):
        modules = {match[1] for match in map(_TORNADO_MODULE.search, names) if match}
        return sorted(f"{module.replace('.', '/')}.py" for module in modules)
    return listed_files(names)


def smith_runner(row: Row, files: list[str]) -> Runner:
    targets = shlex.join(files)
    if row.test_cmd:
        return Runner(f"{row.test_cmd} {targets}", usual_log(row))
    match row.instance_id.partition(".")[0]:
        case "un33k__python-slugify":
            return Runner("python test.py --verbose", "unittest")
        case "tornadoweb__tornado":
            return Runner("python -m tornado.test --verbose", "unittest")
        case "mido__mido":
            return Runner(f"pytest {_SMITH_PYTEST} -c /dev/null {targets}")
        case "pydantic__pydantic":
            return Runner(f"/root/.local/bin/uv run --no-sync pytest {_SMITH_PYTEST} {targets}")
        case "python__mypy":
            raise ValueError("repo: envfarm does not support mypy's data-driven tests")
    _require_pytest_ids(row)
    return Runner(f"{_PYTEST} {_SMITH_PYTEST} {targets}")


def bench_runner(row: Row, patched: list[str]) -> Runner:
    """The official repositories run the files that `test_patch` leaves."""
    files = [path for path in patched if not path.endswith(_DATA)]
    if row.test_cmd:
        return Runner(f"{row.test_cmd} {shlex.join(files)}", usual_log(row))
    if row.repo == "django/django":
        return _django(row.version, files)
    if row.repo == "sympy/sympy":
        return Runner(f"{_SYMPY} {shlex.join(files)}", "sympy")
    if row.repo == "sphinx-doc/sphinx":
        return Runner(f"tox --current-env -epy39 -v -- -rA {shlex.join(files)}")
    if row.repo in _PLAIN_PYTEST:
        return Runner(f"pytest -rA {shlex.join(files)}", prepare=_install(row))
    _require_pytest_ids(row)
    return Runner(f"{_PYTEST} {shlex.join(listed_files(row.FAIL_TO_PASS + row.PASS_TO_PASS))}")


def _django(version: str, files: list[str]) -> Runner:
    modules = (path.removeprefix("tests/").removesuffix(".py").replace("/", ".") for path in files)
    settings = "" if version == "1.9" else "--settings=test_sqlite --parallel 1"
    old = f"{_UTF8}; python setup.py install"
    prepare = {"1": old, "2": old, "3": f"{_MAKE_LOCALE}; {_UTF8}"}.get(version[:1], "")
    return Runner(f"{_DJANGO} {settings} {shlex.join(modules)}", "unittest", prepare)


def _install(row: Row) -> str:
    """The others are installed in place, and installing them again needs the network."""
    if row.repo == "psf/requests":
        return "python -m pip install ."
    if row.repo == "scikit-learn/scikit-learn":
        return "python -m pip install --no-use-pep517 --no-build-isolation -e ."
    if row.repo == "matplotlib/matplotlib" and row.version[:1] in ("1", "2"):
        return "python setup.py build; python setup.py install"
    return ""


def _require_pytest_ids(row: Row) -> None:
    if not any(".py::" in name for name in (*row.FAIL_TO_PASS, *row.PASS_TO_PASS)):
        problem = f"envfarm does not know how to run the tests of {row.repo[:80]!r}"
        raise ValueError(f"repo: {problem}, as they are not pytest's; give test_cmd and log_parser")
