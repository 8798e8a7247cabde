"""What a synthesis is asked for."""

from dataclasses import dataclass
from pathlib import Path

from envfarm.authoring.synthesis.candidates import Method
from envfarm.errors import InputError
from envfarm.inputs import suggest

WRITER = "writer"


@dataclass(frozen=True)
class Settings:
    repository: Path
    out: Path
    count: int = 20
    methods: tuple[Method, ...] = tuple(Method)
    image: str | None = None
    """With None, the bundled image and the repository's requirements."""
    pip: tuple[str, ...] = ()
    max_tests: int = 100
    repeats: int = 1


def parse_methods(text: str) -> tuple[Method, ...]:
    names = [name.strip().lower() for name in text.split(",")]
    if unknown := [name for name in names if name not in tuple(Method)]:
        hint = suggest(unknown[0], map(str, Method))
        raise InputError(f"--methods: unknown method '{unknown[0]}'{hint}")
    return tuple(method for method in Method if method in names)
