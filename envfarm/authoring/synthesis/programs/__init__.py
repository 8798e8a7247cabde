"""Programs that run in a guest. They are read as text, and keep to the syntax of Python 3.8."""

from functools import cache
from importlib.resources import files


@cache
def source_of(name: str) -> str:
    return files(__name__).joinpath(f"{name}.py").read_text(encoding="utf-8")
