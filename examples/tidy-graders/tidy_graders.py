"""Two graders: one reads the diff, and one runs a command in a VM."""

from pydantic import Field

from envfarm import Attempt, Check, Grader, Score


class NoLeftovers(Grader):
    """The share of `words` that no added line holds."""

    words: list[str] = Field(default=["TODO", "breakpoint()"], min_length=1)

    async def grade(self, attempt: Attempt) -> Score:
        added = "\n".join(line for line in attempt.diff.split("\n") if line.startswith("+"))
        checks = [Check(name=f"no {word}", value=word not in added) for word in self.words]
        found = [word for word in self.words if word in added]
        reason = f"added {', '.join(found)}" if found else "nothing was left behind"
        return Score(value=1 - len(found) / len(self.words), reason=reason, checks=checks)


class Compiles(Grader):
    """1 if every Python file in the workspace compiles."""

    async def grade(self, attempt: Attempt) -> Score:
        async with attempt.vm(tests=False) as vm:
            # -I keeps a submitted compileall.py from being the one that runs.
            result = await vm.exec("python3 -I -m compileall -q .", timeout=self.timeout)
        reason = result.stdout.decode(errors="replace")[-1000:]
        return Score(value=result.exit_code == 0, reason=reason, timed_out=result.timed_out)
