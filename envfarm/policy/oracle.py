"""`oracle` applies a task's solution through the built-in tools."""

import base64
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from shlex import quote

from envfarm.errors import InputError
from envfarm.files import File, Tree
from envfarm.policy.protocol import Call, Conversation, Prompt
from envfarm.policy.scripted import AuthorsCall, NoopPolicy, Playback
from envfarm.task import Task

_SCRIPT = "solve.sh"
_SCRIPT_FOLDER = "/solution"
# The shell that runs commands: bash, if the image has it.
_RUN_SCRIPT = f'"$0" {_SCRIPT_FOLDER}/{_SCRIPT}'
_SCRIPT_SECONDS = 3600
_ENCODED = "/tmp/solution.base64"


class OraclePolicy(NoopPolicy):
    def check(self, task: Task) -> None:
        if not task.solution:
            raise InputError("the oracle needs a solution, and this task has none")

    def converse(self, prompt: Prompt) -> Conversation:
        # All in one turn, so that the turn limit does not bound the size of a solution.
        return Playback([list(_calls(prompt.task, prompt.workspace))])


def _calls(task: Task, workspace: str) -> Iterator[Call]:
    if _SCRIPT not in task.solution:
        yield from _copy(task.solution, workspace)
        return
    # A script that was saved on Windows would fail on its first line.
    text = task.solution[_SCRIPT].data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    for call in _copy(task.solution | {_SCRIPT: File(data=text)}, _SCRIPT_FOLDER):
        yield replace(call, as_root=True)
    yield AuthorsCall("shell", {"command": _RUN_SCRIPT, "timeout": _SCRIPT_SECONDS})


def as_the_oracle_made(turn: Sequence[Call]) -> list[Call]:
    """One of its recorded turns, with the rights that a transcript does not keep."""
    placing = len(turn) - 1 if turn and turn[-1].args.get("command") == _RUN_SCRIPT else 0
    return [AuthorsCall(call.tool, call.args, as_root=n < placing) for n, call in enumerate(turn)]


def _copy(tree: Tree, root: str) -> Iterator[Call]:
    for relative, file in sorted(tree.items()):
        path = posixpath.join(root, relative)
        if file.kind == "file":
            yield from _copy_file(path, file)
        elif file.kind == "symlink":
            link = f"ln -sfnT -- {quote(file.data.decode())} {quote(path)}"
            yield _shell(f"mkdir -p {quote(posixpath.dirname(path))} && {link}")
        else:
            yield _shell(f"mkdir -p {quote(path)}")


def _copy_file(path: str, file: File) -> Iterator[Call]:
    try:
        yield AuthorsCall("write_file", {"path": path, "content": file.data.decode()})
    except UnicodeDecodeError:
        yield AuthorsCall(
            "write_file", {"path": _ENCODED, "content": base64.b64encode(file.data).decode()}
        )
        folder = quote(posixpath.dirname(path))
        yield _shell(f"mkdir -p {folder} && base64 -d {_ENCODED} >{quote(path)}")
    if file.mode & 0o100:
        yield _shell(f"chmod +x {quote(path)}")


def _shell(command: str) -> Call:
    return AuthorsCall("shell", {"command": command})
