"""An evaluation by the real command, whose episodes wait until a test lets their node go on."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

from envfarm import Grader, Score
from support import ENVFARM, read_rows, wait_for


class Held(Grader):
    """Holds a VM open meanwhile. Its reason is the address of its node."""

    folder: str

    async def grade(self, attempt):
        node, folder = os.environ.get("ENVFARM_TEST_NODE", "local"), Path(self.folder)
        if (folder / f"break-{node}").exists():
            raise OSError("the disk is on fire")
        async with attempt.vm():
            with (folder / f"began-{node}").open("a") as began:
                print(attempt.episode.id, file=began)
            while not (folder / f"go-{node}").exists():
                await asyncio.sleep(0.1)
        return Score(value=1, reason=node)


class WatchedRun:
    def __init__(self, folder, address, tasks=6, *settings):
        self.folder, self.out, self.size = folder, folder / "run", 2 * tasks
        grader = {"type": "cluster.watched:Held", "folder": str(folder), "timeout": 900}
        rows = (
            {"name": f"t{n}", "instruction": "Wait.", "graders": [grader]} for n in range(tasks)
        )
        (folder / "tasks.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        settings = [f"cluster.address={address}", "concurrency=2", "errors.budget=0", *settings]
        self._flags = ["--tasks", "tasks.jsonl", "--policy", "noop", "--group-size", "2"]
        self._flags += [f"--set={setting}" for setting in settings]
        self.process = None

    def start(self, flags=None, wrapper=()):
        with (self.folder / "said").open("w") as said:
            self.process = subprocess.Popen(
                [*wrapper, *ENVFARM, "run", "--out", self.out, *(flags or self._flags)],
                cwd=self.folder,
                stdout=said,
                stderr=said,
                start_new_session=True,
            )
        return self

    @property
    def said(self):
        return (self.folder / "said").read_text()

    def until(self, condition):
        wait_for(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.said

    def began_on(self, ip):
        file = self.folder / f"began-{ip}"
        return file.read_text().split() if file.exists() else []

    def until_full(self, *ips):
        self.until(lambda: all(len(self.began_on(ip)) >= 2 for ip in ips))

    def let_go(self, *ips):
        for ip in ips:
            (self.folder / f"go-{ip}").touch()

    def ends_with(self, status):
        assert self.process.wait(300) == status, self.said
        print(self.said)
        # Ray's own lines begin with a date, or a process in brackets.
        assert "Traceback" not in self.said
        assert not [s for s in self.said.splitlines() if s.startswith(("(", "20", "[20", "\x1b"))]

    def finish(self):
        """The node that graded each episode. None is lost, doubled or an error."""
        self.ends_with(0)
        rows = read_rows(self.out / "episodes.jsonl")
        assert len(rows) == len({row["id"] for row in rows}) == self.size
        assert {row["reward"] for row in rows} == {1}
        return {row["id"]: self._grade(row["id"])["score"]["reason"] for row in rows}

    def _grade(self, id_):
        return json.loads((self.out / f"transcripts/{id_}.json").read_text())["grades"][0]
