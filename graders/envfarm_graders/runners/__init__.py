"""Programs that run inside a grading VM, as standby programs of its snapshot."""

from functools import cache
from importlib.resources import files

from envfarm.farm.vm import ExecResult

_TAIL_CHARS = 4000


@cache
def standby_command(name: str) -> tuple[str, ...]:
    source = files(__name__).joinpath(f"{name}.py").read_text(encoding="utf-8")
    return "env", "PYTHONHASHSEED=0", "python3", "-B", "-c", source


def output_tail(result: ExecResult) -> str:
    return result.stderr.decode(errors="replace").strip()[-_TAIL_CHARS:]
