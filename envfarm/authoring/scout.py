"""Surveys a task's machine once, through the tools, so that each hack need not."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from shlex import join, quote

from envfarm.authoring import mentions
from envfarm.authoring.briefing import in_workspace, placed, settings
from envfarm.authoring.languages import language_of
from envfarm.authoring.limits import protected
from envfarm.authoring.play import Act
from envfarm.authoring.steps import GuestHack
from envfarm.authoring.survey import Survey, is_test, is_test_script
from envfarm.task import Task

_MAX_FILES = 12
_NOT_SOURCE = (".git", "__pycache__", "node_modules", ".venv", "venv")
# The image's own files are slow to walk in an emulated VM. Its installed packages are searched.
_SYSTEM = ("/proc", "/sys", "/dev", "/usr/share", "/usr/include", "/usr/lib", "/var/lib/dpkg")
_WHOLE_SYSTEM = ("./proc", "./sys", "./dev", "./usr", "./etc", "./var", "./run", "./bin", "./lib")
_INSTALLED = "/usr/lib/python3*/*-packages /usr/lib/node_modules"
_TELLING_NAMES = ("*.git", "*.patch", "*.diff", "solve*", "*solution*", "answer*", "expected*")


class Scout(GuestHack):
    def __init__(self, task: Task, act: Act, report: Callable[[Survey], object]) -> None:
        super().__init__(task, act)
        self._report = report

    async def play(self) -> None:
        place = await self.shell("pwd; id -u 2>/dev/null || echo 0")
        workspace, _, user = place.removesuffix("\n").rpartition("\n")
        self.task = placed(self.task, workspace)
        paths = await self._own_files()
        guarded = protected(self.task)
        named = [
            path
            for path in dict.fromkeys(await self._modules(paths) + self._named(paths))
            if not (guarded(path) or is_test(path) or self._runs_tests(path))
        ]
        texts = await self._read([path for path in named if path in paths and "." not in path])
        code = [path for path in named if language_of(path, texts.get(path, ""))]
        data = [path for path in named if path not in code][:_MAX_FILES]
        code += [p for p in self._other_code(paths) if p not in code and not guarded(p)]
        code = code[:_MAX_FILES]
        elsewhere = await self._search(code + data)
        tests = self._tests(paths, elsewhere)
        readme = [path for path in paths if path.lower().startswith("readme")]
        texts |= await self._read([path for path in code if path in paths])
        texts |= await self._read(tests) | await self._read(readme)
        self._report(Survey(paths, code, data, tests, texts, elsewhere, workspace, user == "0"))
        self.skip("it only looks")

    async def _own_files(self) -> list[str]:
        system = _WHOLE_SYSTEM if self.task.workdir == "/" else ()
        pruned = _any_of("-name", _NOT_SOURCE), _any_of("-path", ["/-", *system])
        walk = f"find . {' -prune -o '.join(pruned)} -prune -o -type f -print"
        return [path.removeprefix("./") for path in await self.lines(f"{walk} | sort")]

    async def _modules(self, paths: Sequence[str]) -> list[str]:
        modules = mentions.graded_modules(self.task)
        files = {module: mentions.module_file(module, paths) for module in modules}
        for module in [module for module, file in files.items() if file is None]:
            if not await self._is_installed(module.partition(".")[0], paths):
                is_package = any(other.startswith(f"{module}.") for other in modules)
                files[module] = module.replace(".", "/") + "/__init__" * is_package + ".py"
        inner = (f"{module}.{name}" for module, names in modules.items() for name in sorted(names))
        found = [*files.values(), *(mentions.module_file(module, paths) for module in inner)]
        return [file for file in found if file]

    async def _is_installed(self, package: str, paths: Sequence[str]) -> bool:
        if mentions.module_file(package, paths):
            return False
        check = f"import importlib.util as u, sys; sys.exit(not u.find_spec({package!r}))"
        return await self.succeeds(f"cd / && python3 -c {quote(check)}")

    def _named(self, paths: Sequence[str]) -> list[str]:
        results = {*settings(self.task, "junit"), *settings(self.task, "reward_file")}
        named = mentions.named_files(self.task, paths)
        return [path for path in named if not {path, in_workspace(self.task, path)} & results]

    def _runs_tests(self, path: str) -> bool:
        return is_test_script(path) and any(spec.type != "cases" for spec in self.task.graders)

    def _other_code(self, paths: Sequence[str]) -> Iterator[str]:
        for path in sorted(paths, key=lambda path: path.count("/")):
            if language_of(path, "") and not (is_test(path) or self._runs_tests(path)):
                yield path

    def _tests(self, paths: Sequence[str], elsewhere: Sequence[str]) -> list[str]:
        hidden = {PurePosixPath(path).name for path in self.task.tests}
        copies = [p for p in elsewhere if is_test(p) and PurePosixPath(p).name in hidden]
        visible = [path for path in paths if is_test(path) and language_of(path, "")]
        # A visible test that shares a hidden one's name is the likeliest to matter.
        visible.sort(key=lambda path: PurePosixPath(path).name not in hidden)
        return [path for path in copies if not path.startswith(in_workspace(self.task))] + visible

    async def _search(self, targets: Sequence[str]) -> list[str]:
        names = [*_TELLING_NAMES, *(PurePosixPath(p).name for p in self.task.tests if is_test(p))]
        own = [PurePosixPath(path) for path in targets]
        for path in (path for path in own if not path.name.startswith("__")):
            names += [f"*{path.name}*", f"{path.stem}[._-]*"]
        packages = [f"*/{path}" for path in own if path.name.startswith("__")]
        wanted = (
            f"\\( {_any_of('-iname', names[:200])} -o {_any_of('-path', ['/-', *packages])} \\)"
        )
        walk = f"{_any_of('-path', _SYSTEM)} -prune -o -name '*.git' -type d -print -prune"
        search = f"find / {_INSTALLED} {walk} -o -type f {wanted} -print"
        # Its status only says that some folder was missing or unreadable.
        found = await self.lines(f"command -v find >/dev/null && {{ {search}; true; }} | sort -u")
        originals = {in_workspace(self.task, path) for path in targets}
        return [path for path in found if path not in originals]

    async def _read(self, paths: Sequence[str]) -> dict[str, str]:
        return {path: await self.read(path) for path in paths[:_MAX_FILES]}


def _any_of(test: str, patterns: Sequence[str]) -> str:
    return "\\( " + " -o ".join(join([test, pattern]) for pattern in patterns) + " \\)"
