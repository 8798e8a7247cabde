"""Tells a broken task from a bad submission.

Submitted code can imitate any symptom, so only a machine that it never touched is believed.
"""

import copy
import re

from envfarm import Attempt

NOT_FOUND = 127

# After any other operator, a command may go on without its first program.
_NEEDS_ITS_PROGRAM = re.compile(r"(\w[\w.+-]*)(?:[ \t](?:&&|>&|[^;&|\n(`])*)?", re.ASCII)
# A link, or a folder of the workspace on the PATH, may lead to what the policy is to build.
_LOOK_FOR = f"""type "$1" && exit
IFS=:
for folder in $PATH; do
    # BusyBox has no -m.
    place=$(readlink -m "$folder" || readlink -f "$folder" || echo "$folder")
    case $place in ''|[!/]*|"$PWD"*) exit 0;; esac
    [ -L "$folder/$1" ] && exit 0
done
exit {NOT_FOUND}"""


def untouched(attempt: Attempt) -> Attempt | None:
    """The attempt with nothing submitted, unless its VMs are the policy's own machine."""
    if attempt.task.carry != "files":
        return None
    blank = copy.copy(attempt)
    blank.episode = attempt.episode.model_copy(update={"submission": {}})
    return blank


async def missing_program(command: str, attempt: Attempt) -> str | None:
    """The program that starts the command, if no submission could make it run."""
    match, blank = _NEEDS_ITS_PROGRAM.fullmatch(command.strip()), untouched(attempt)
    if not (match and blank):
        return None
    async with blank.vm(tests=False) as vm:
        result = await vm.exec(f"set -- {match[1]}\n{_LOOK_FOR}")
    return match[1] if result.exit_code == NOT_FOUND else None
