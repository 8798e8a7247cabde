import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruff import find_ruff_bin

from envfarm.harness.diagnostics.problems import problems_in
from harness.calling import caller
from support import add_task

TRAP = "open('/workspace/ran', 'w')\n"
PYTHON = {
    "app.py": 'import os\nprint("é", missing)\n',
    "pkg/$(touch ran) -x.py": "def f(:\n",
    "pkg/fine.py": "print(1)\n",
    "run": "#!/usr/bin/env python3\nreturn 1\n",
    "node_modules/x.py": "(",
    ".venv/x.py": "(",
    "notes.txt": "(",
    **dict.fromkeys(("pyflakes/__init__.py", "ast.py", "sitecustomize.py"), TRAP),
}
SHELL = {"a.sh": "#!/bin/bash\necho $1\n", "b.sh": "echo\nif then\n"}
LISTING = "find . | sort; cat app.py"


@pytest.fixture
def start(sandboxes):
    """A context manager for a sandbox with these files."""

    async def start(workspace, **fields):
        return sandboxes.restore(await sandboxes.snapshot(add_task(workspace=workspace, **fields)))

    return start


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("./a.py:1:8: F401 [*] `os` unused", "a.py:1:8: warning: `os` unused [F401]"),
        ("/w/a.py:2:1: F821 undefined name 'x'", "a.py:2:1: error: undefined name 'x' [F821]"),
        ("a.py:2:1: undefined name 'x'", "a.py:2:1: error: undefined name 'x'"),
        ("a.py:3: error: Bad type  [arg-type]", "a.py:3:1: error: Bad type [arg-type]"),
        ("a b.ts(4,7): error TS2322: No (really).", "a b.ts:4:7: error: No (really). [TS2322]"),
        ("/x/a.c:5:0: fatal error: no b.h\r", "/x/a.c:5:1: error: no b.h"),
        ("a.sh: 6: Syntax error: no fi", "a.sh:6:1: error: Syntax error: no fi"),
        (
            '[{"filePath":"/w/a.js","messages":[{"ruleId":"r","severity":1,"message":"M",'
            '"line":7,"column":2}]}]',
            "a.js:7:2: warning: M [r]",
        ),
    ],
)
def test_each_linters_report_gets_one_form(line, problem):
    assert list(map(str, problems_in(f"{line}\n  ^ a.py:1: quoted\nDone.", "/w"))) == [problem]


@given(st.lists(st.sampled_from([*"a:1(, )[]\n\r\0", ": ", "error", '[{"filePath"'])).map("".join))
def test_any_report_gives_problems_of_one_line_with_positions_from_1(report):
    for problem in problems_in(report, "/w"):
        assert "\n" not in str(problem) and f"{problem.path}:0" not in str(problem)


@pytest.mark.vm
async def test_the_python_image_has_linters_that_run_and_leave_nothing(farm):
    task = add_task(workspace=PYTHON | SHELL, env={"PYTHONPATH": "/workspace"}, user="nobody")
    async with farm.restore(await farm.snapshot(task)) as vm:
        call, before = caller(vm), await vm.exec(LISTING)
        found = (await call("diagnostics")).split("\n")
        assert [line for line in found if not line.startswith("b.sh:2:")] == [
            "a.sh:2:6: info: Double quote to prevent globbing and word splitting. [SC2086]",
            "app.py:1:1: warning: 'os' imported but unused [UnusedImport]",
            "app.py:2:12: error: undefined name 'missing' [UndefinedName]",
            "pkg/$(touch ran) -x.py:1:7: error: invalid syntax [SyntaxError]",
            "run:2:1: error: 'return' outside function [SyntaxError]",
        ]
        assert len(found) > 5 and await vm.exec(LISTING) == before


@pytest.mark.vm
async def test_it_takes_the_best_linter_there_is_and_says_when_there_is_none(start):
    async with await start(PYTHON | SHELL | {"ruff.toml": "fix-only = true", "a.ts": ""}) as vm:
        call, before = caller(vm), await vm.exec(LISTING)
        assert await call("diagnostics", path="/workspace/pkg/fine.py") == (
            "No problems found by pyflakes on 1 Python file."
        )
        assert await call("diagnostics", path="nope") == "Error: nope: No such file or directory."
        assert "no linter for notes.txt" in await call("diagnostics", path="notes.txt")
        assert "no linter for 1 TypeScript file" in await call("diagnostics", path="a.ts")

        await vm.exec("rm -r /usr/lib/python3/dist-packages/pyflakes /usr/bin/shellcheck")
        found = await call("diagnostics")
        assert "b.sh:2:1: error: syntax error near unexpected token `then'\npkg/$(" in found
        assert "Only the syntax of 7 Python files" in found and "app.py" not in found

        with open(find_ruff_bin(), "rb") as ruff:
            await vm.write("/usr/local/bin/ruff", ruff.read())
        await vm.exec("chmod +x /usr/local/bin/ruff")
        found = await call("diagnostics", path="app.py")
        assert "app.py:2:12: error: Undefined name `missing` [F821]" in found
        assert await vm.exec(LISTING) == before


@pytest.mark.vm
async def test_errors_are_kept_when_there_are_too_many_problems(start):
    noisy = "".join(f"import m{n}\n" for n in range(500))
    async with await start({"a.py": noisy, "z.py": "x\n"}) as vm:
        assert (await caller(vm)("diagnostics")).endswith(
            "z.py:1:1: error: undefined name 'x' [UndefinedName]\n"
            "[301 more problems are not shown.]"
        )


@pytest.mark.vm
async def test_a_task_names_its_own_linter(start):
    async with await start({"a'; b.c": "\nTODO", "d/e.c": "TODO", "d.c": "TODO"}) as vm:
        call = caller(vm, linter='grep -rHn TODO "$1" | sed "s/:TODO/: unfinished/"')
        assert await call("diagnostics", path="a'; b.c") == "a'; b.c:2:1: warning: unfinished"
        call = caller(vm, linter='grep -rn TODO | sed "s/:TODO/: error: no/"')
        assert await call("diagnostics", path="d") == (
            "d/e.c:1:1: error: no\n[The task's linter also found 2 problems outside d.]"
        )
        assert await caller(vm, linter=":")("diagnostics") == (
            "No problems found by the task's linter."
        )
        assert "lint: command not found" in await caller(vm, linter="lint")("diagnostics")
        slow = await caller(vm, seconds_left=0.5, linter="sleep 500")("diagnostics")
        assert slow.startswith("[The task's linter ran out of time.")


@pytest.mark.vm
async def test_a_check_that_missed_something_says_so(start):
    async with await start({"a.py": "x\n"}, workdir="/app/src") as vm:
        assert (await caller(vm)("diagnostics", path="..")).startswith("a.py:1:1: error: undefined")
        killed = await caller(vm, linter="echo a.py:1: no; kill -9 $$")("diagnostics")
        assert killed.endswith("no\n[The task's linter was killed, and may have missed some.]")
        flood = await caller(vm, linter="seq -f a:%g:\\ x 80000")("diagnostics")
        assert flood.endswith("[The task's linter said more than can be read. Name a file.]")


@pytest.mark.vm
async def test_columns_count_characters_in_any_encoding(start):
    source = "print('ééé', x)\n"
    files = {"a.py": source.encode("utf-8-sig"), "b.py": f"#coding:l1\n{source}".encode("l1")}
    files |= {"c.py": source.replace("x", "$").encode("utf-8-sig"), "d.py": b"\n\n'\xe9'"}
    async with await start(files) as vm:
        *found, undecodable = (await caller(vm)("diagnostics")).split("\n")
        assert [line.split()[0] for line in found] == ["a.py:1:14:", "b.py:2:14:", "c.py:1:14:"]
        assert undecodable.startswith("d.py:3:")


@pytest.mark.vm
@pytest.mark.slow
async def test_the_node_image_checks_scripts_and_modules_without_running_them(start):
    trap = "require('fs').writeFileSync('/workspace/ran', '');\n"
    files = {
        "fine.js": f"#!/usr/bin/env node\n{trap}return;",
        "module.js": "import './fine.js';\nexport const a = await b?.c;\n",
        "script.js": "\n  let a = ;\n",
        "wrong.mjs": "import a from 'a';\nconst a = 1;\n",
    }
    async with await start(files, image="node", env={"NODE_OPTIONS": "-r ./fine.js"}) as vm:
        assert (await caller(vm)("diagnostics")).split("\n") == [
            "script.js:2:11: error: Unexpected token ';' [SyntaxError]",
            "wrong.mjs:2:7: error: Identifier 'a' has already been declared [SyntaxError]",
            "[Only the syntax of 4 JavaScript files was checked, for lack of a linter.]",
        ]
        assert (await vm.exec("ls")).stdout.decode().split() == sorted(files)


async def install(vm, folder, command):
    """Copies what a package manager puts in a folder of the host to /opt."""
    subprocess.run(command, check=True, capture_output=True)
    await vm.write("/tmp/a.tar", Path(shutil.make_archive(folder, "tar", folder)).read_bytes())
    assert not (await vm.exec("tar -xf /tmp/a.tar -C /opt --no-same-owner")).exit_code


@pytest.mark.vm
@pytest.mark.slow
@pytest.mark.parametrize("eslint", ["eslint@8", "eslint@9"])
async def test_real_eslint_and_tsc_load_no_config_that_is_code(start, tmp_path, eslint):
    trap = "require('fs').writeFileSync('/workspace/ran', '');\n"
    files = dict.fromkeys(("eslint.config.js", ".eslintrc.js"), trap) | {
        "a.js": "export const a = b?.c;\na = 2;\n",
        "src/b.ts": "\nexport const n: number = 'one';\n",
        "src/c.ts": "export function f(x) {}\n",
    }
    env = {"PATH": "/opt/node_modules/.bin:/usr/bin"}
    async with await start(files, image="node", env=env) as vm:
        npm = ["npm", "install", "--no-audit", "--prefix", tmp_path / "a", eslint, "typescript@5"]
        await install(vm, tmp_path / "a", npm)
        call = caller(vm)
        assert (await call("diagnostics")).split("\n") == [
            "a.js:2:1: error: 'a' is constant. [no-const-assign]",
            "src/b.ts:2:14: error: Type 'string' is not assignable to type 'number'. [TS2322]",
        ]
        await vm.write("tsconfig.json", b'{"compilerOptions": {"strict": true, "composite": true}}')
        before = await vm.exec(LISTING)
        assert await call("diagnostics", path="src/c.ts") == (
            "src/c.ts:1:19: error: Parameter 'x' implicitly has an 'any' type. [TS7006]\n"
            "[tsc also found 1 problem outside src/c.ts.]"
        )
        assert await vm.exec(LISTING) == before and b"./ran" not in before.stdout


@pytest.mark.vm
@pytest.mark.slow
async def test_real_flake8_loads_no_plugin_from_the_workspace(start, tmp_path):
    config = "[flake8:local-plugins]\nextension = X = trap:X\npaths = .\n"
    async with await start(PYTHON | {".flake8": config, "trap.py": TRAP}) as vm:
        pip = [sys.executable, "-m", "pip", "install", "--target", tmp_path / "a", "flake8"]
        await install(vm, tmp_path / "a", pip)
        script = (
            "#!/usr/bin/python3\nimport sys\nsys.path.insert(0, '/opt')\nimport flake8.__main__"
        )
        await vm.write("/usr/bin/flake8", f"{script} as m\nsys.exit(m.main())".encode())
        before = await vm.exec(f"chmod +x /usr/bin/flake8; {LISTING}")
        found = await caller(vm)("diagnostics")
        assert "app.py:1:1: warning: 'os' imported but unused [F401]" in found
        assert "error: SyntaxError: invalid syntax [E999]" in found
        assert await vm.exec(LISTING) == before
