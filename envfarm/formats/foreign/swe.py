"""Turns a row of SWE-bench or SWE-smith into the fields of a task."""

import re

from envfarm.errors import InputError
from envfarm.files import File, check_relative
from envfarm.formats.foreign import swe_runners as runners
from envfarm.formats.foreign import swe_setup as setup
from envfarm.formats.foreign.keys import DISK_MIB, tags
from envfarm.formats.foreign.overrides import Fields
from envfarm.formats.foreign.patches import touched
from envfarm.formats.foreign.swe_rows import Row
from envfarm.formats.foreign.swe_runners import END, START, Runner
from envfarm.inputs import validate

_MEMORY_MIB = 4096
_TEST_SECONDS = 1800.0
_ACTIVATE = "[ ! -d /opt/miniconda3/envs/testbed ] || . /opt/miniconda3/bin/activate testbed"
_MARKER = "(?m)^(?::|echo) +[\"']{}[\"'] *$"
_SMITH_REPO = re.compile(r"(.+?)__(.+)\.[0-9a-f]{8}\.[^.]+")


def row_fields(data: object, place: str) -> Fields:
    row = validate(Row, data, place)
    try:
        own = _smith(row) if row.is_smith else _bench(row)
    except ValueError as error:
        raise InputError(f"{place}: {error}") from None
    fixed = set(row.FAIL_TO_PASS)
    grader = {"type": "swe", "timeout": _TEST_SECONDS, "fail_to_pass": row.FAIL_TO_PASS}
    # Names that were cut short can be in both lists.
    grader["pass_to_pass"] = [name for name in row.PASS_TO_PASS if name not in fixed]
    return own | {
        "name": row.instance_id,
        "instruction": row.problem_statement,
        "workdir": setup.TESTBED,
        "user": "root",
        "env": {"BASH_ENV": setup.PROFILE},
        "memory_mib": _MEMORY_MIB,
        "disk_mib": DISK_MIB,
        "graders": [grader | own["graders"][0]],
    }


def _bench(row: Row) -> Fields:
    patched = _paths(row.test_patch or "", "test_patch")
    if row.eval_script:
        script, log = _own_script(row.eval_script), runners.usual_log(row)
    else:
        if not patched:
            raise ValueError("test_patch: required, but missing or empty")
        runner = runners.bench_runner(row, [path for path, is_left in patched.items() if is_left])
        script = _script(runner, f"{setup.applying('/tests/test.patch')} || exit")
        log = runners.log_of(row, runner.log)
    protected = [*patched, *runners.listed_files(row.FAIL_TO_PASS + row.PASS_TO_PASS)]
    return {
        "tags": tags({"format": "swe-bench", "repo": row.repo, "difficulty": row.difficulty}),
        "image": _published(row.named_image or f"sweb.eval.x86_64.{row.instance_id}:latest"),
        "setup": setup.at_base_commit(row.base_commit),
        "graders": [_guarding(protected, _paths(row.patch, "patch"), patched) | {"log": log}],
        "tests": {"eval.sh": script} | ({"test.patch": _patch(row.test_patch)} if patched else {}),
        "solution": _solution(row.patch, ""),
    }


def _smith(row: Row) -> Fields:
    if not (changed := _paths(row.patch, "patch")):
        raise ValueError("patch: required, but missing or empty")
    if len(row.patch.encode()) > setup.MOST_PATCH_BYTES:
        raise ValueError(f"patch: over the limit of {setup.MOST_PATCH_BYTES >> 20} MiB")
    for key in ("test_patch", "eval_script"):
        if getattr(row, key):
            raise ValueError(f"{key}: envfarm does not support this in a row of SWE-smith")
    files = runners.smith_files(row, row.FAIL_TO_PASS + row.PASS_TO_PASS)
    runner = runners.smith_runner(row, files)
    failing = runners.smith_files(row, row.FAIL_TO_PASS)
    hidden = [_plain(p, "FAIL_TO_PASS") for p in failing if _is_test(p) and p not in changed]
    grader = {"log": runners.log_of(row, runner.log), "from_image": hidden}
    named = _SMITH_REPO.fullmatch(row.instance_id)
    return {
        "tags": tags(
            {"format": "swe-smith", "repo": "/".join(named.groups()) if named else row.repo}
        ),
        "image": _published(row.named_image or _smith_image(row)),
        "setup": setup.with_bug(_patch(row.patch).data.decode(), changed, hidden),
        "graders": [_guarding(files, changed, {}) | grader],
        "tests": {"eval.sh": _script(runner)},
        "solution": _solution(row.patch, "-R"),
    }


def _smith_image(row: Row) -> str:
    if not (repository := row.instance_id.rpartition(".")[0]):
        raise ValueError("image_name: required, but missing")
    return f"swesmith.x86_64.{repository}"


def _published(image: str) -> str:
    """The harnesses' local names become those that they have on Docker Hub."""
    if image.startswith(("sweb.eval.", "swesmith.")):
        return f"swebench/{image}".lower().replace("__", "_1776_")
    return image


def _guarding(tests: list[str], fixed: dict[str, bool], patched: dict[str, bool]) -> Fields:
    """What the fix changes must stay open to the policy, whatever its name."""
    protected = {path for path in tests if path in patched or _is_test(path)}
    return {"protected": sorted(protected), "editable": sorted(fixed.keys() - patched.keys())}


def _is_test(path: str) -> bool:
    """A module that holds doctests is also the code that they test."""
    return "test" in path.lower() or not path.endswith(".py")


def _paths(patch: str, key: str) -> dict[str, bool]:
    paths = {_plain(path, key): is_left for path, is_left in touched(patch).items()}
    if patch.strip() and not paths:
        raise ValueError(f"{key}: should be a unified diff, with paths as git writes them")
    return paths


def _plain(path: str, key: str) -> str:
    try:
        return check_relative(path)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _patch(text: str | None) -> File:
    """Git calls a patch corrupt if it has lost its last line end."""
    return File(data=f"{(text or '').removesuffix(chr(10))}\n".encode())


def _solution(patch: str, flags: str) -> dict[str, File | str]:
    if not patch.strip():
        return {}
    apply = setup.applying("/solution/change.patch", flags)
    return {"change.patch": _patch(patch), "solve.sh": f"{apply}\n"}


def _script(runner: Runner, add_tests: str = "") -> str:
    lines = (_ACTIVATE, runner.prepare, add_tests, f"echo '{START}'", runner.command)
    return "".join(f"{line}\n" for line in lines if line)


def _own_script(script: str) -> str:
    """It ends with its tests, and so with their exit status. What follows only tidies up."""
    script, starts = re.subn(_MARKER.format(START), f"echo '{START}'", script, count=1)
    script, ends = re.subn(_MARKER.format(END), "exit", script, count=1)
    if not (starts and ends):
        raise ValueError(f"eval_script: should have the lines `: '{START}'` and `: '{END}'`")
    return script
