"""The pytest plugin that picks the required tests and records what became of each."""

import pytest

MESSAGE_CHARS = 300
# With more messages than this, a report might outgrow a command's output.
MOST_MESSAGES = 1000


class Recorder:
    def __init__(self, tests: str) -> None:
        self.tests = tests
        self.results: dict[str, tuple[str, str]] = {}
        self.collected_all = True
        self.listed: set[str] = set()
        self.messages = 0
        self.lost_folders: tuple[str, ...] = ()
        self.broken = ""
        """What is wrong with the hidden files themselves."""

    def is_required(self, test: str) -> bool:
        if test.startswith(self.lost_folders):
            return False
        stem = test.partition("[")[0]
        levels = (stem[:end] for end, char in enumerate(stem) if char in ":/")
        return not self.listed or not self.listed.isdisjoint((test, stem, *levels))

    def lose_folder(self, conftest: str, error: BaseException) -> None:
        """Its conftest.py failed, so none of its tests may run."""
        folder = conftest.rpartition("/")[0]
        self.check_syntax(conftest, folder)
        self.collected_all = False
        self.lost_folders += (f"{folder}/",)
        self.results[folder or conftest] = "failed on import", shortened(str(error))

    def check_syntax(self, file: str, stake: str) -> None:
        """`stake` is the file or folder that is lost with it."""
        within = (f"{stake}/", f"{stake}::") if stake else ""
        matters = self.is_required(stake) or any(name.startswith(within) for name in self.listed)
        if not (matters and file.endswith(".py")):
            return
        try:
            with open(f"{self.tests}/{file}", "rb") as source:
                compile(source.read(), file, "exec")
        except SyntaxError as error:
            self.broken = shortened(f"tests/{file}: line {error.lineno}: {error.msg}")
        except (OSError, ValueError):
            pass

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.check_syntax(report.nodeid, report.nodeid)
            self.collected_all = False
            self.results[report.nodeid] = f"{report.outcome} on import", self.message(report)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self.is_required(item.nodeid):
            self.results[item.nodeid] = "not run", ""

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self.is_required(item.nodeid)]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        outcome = "xfail" if report.skipped and hasattr(report, "wasxfail") else report.outcome
        is_news = outcome != "passed" or report.when == "call"
        if is_news and self.results.get(report.nodeid, "?")[0] in ("not run", "passed"):
            self.results[report.nodeid] = outcome, "" if report.passed else self.message(report)

    def message(self, report: pytest.CollectReport | pytest.TestReport) -> str:
        self.messages += 1
        if self.messages > MOST_MESSAGES:
            return ""
        if isinstance(report.longrepr, tuple):
            text = report.longrepr[2]
        elif crash := getattr(report.longrepr, "reprcrash", None):
            text = crash.message
        else:
            text = report.longreprtext.rpartition("\n")[2].removeprefix("E ")
        return shortened(text)


def shortened(text: str) -> str:
    return text.strip()[:MESSAGE_CHARS].encode(errors="replace").decode()
