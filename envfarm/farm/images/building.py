"""Builds a Dockerfile with buildah."""

import asyncio
import logging
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from envfarm import cache
from envfarm.errors import FarmError
from envfarm.farm import host
from envfarm.farm.images import layers
from envfarm.farm.images.context import Context
from envfarm.farm.images.dockerfile import HEREDOCS, Dockerfile, base_name
from envfarm.farm.images.image import Image, seal
from envfarm.farm.images.instructions import Instruction
from envfarm.farm.images.loan import LENT, is_borrowed, lend
from envfarm.farm.images.source import Source, Store
from envfarm.farm.images.workshop import PACKAGES, BuildError, JobFailed, Workshop, tail, workshop

_log = logging.getLogger(__name__)

_FORMAT = 1
_BUILD = (
    *("buildah", "bud", "--pull-never", "--format", "docker", "--tag", "localhost/result"),
    # With chroot(2), a step could leave its image for the workshop.
    *("--cap-drop", "SYS_CHROOT", "--build-context", f"envfarm-heredocs={HEREDOCS}"),
    *("--ignorefile", "/dev/null", "--file", "/site/Dockerfile", "/site/context"),
)
_STEP = re.compile(rb"(?:\[(\d+)/\d+\] )?STEP (\d+)/\d+: ")

_Stages = list[list[Instruction]]


class Built(Source):
    """`place` names an instruction for the user."""

    def __init__(
        self,
        name: str,
        dockerfile: Dockerfile,
        bases: Sequence[Source],
        place: Callable[[Instruction], str],
    ) -> None:
        self.bases = bases
        self._name, self._dockerfile, self._place = name, dockerfile, place
        self._context = Context(Path(name).absolute(), dockerfile.sources)

    @cached_property
    def own_digest(self) -> str:
        return cache.key(self._dockerfile.content, self._context_digest)

    @cached_property
    def _context_digest(self) -> str:
        return self._context.digest()

    async def image(self, store: Store) -> Image:
        return await self.image_on([await base.image(store) for base in self.bases], store)

    async def image_on(self, bases: Sequence[Image], store: Store) -> Image:
        own_digest = await asyncio.to_thread(lambda: self.own_digest)
        key = cache.key(_FORMAT, own_digest, [(base.digest, base.oci_config) for base in bases])
        image = await store(key, partial(self._build, bases))
        parent = self._dockerfile.last_base
        return image if parent is None else replace(image, warm=bases[parent].warm)

    async def _build(self, bases: Sequence[Image], folder: Path) -> None:
        host.require("buildah", PACKAGES["buildah"])
        exported = [await layers.as_base(base) for base in bases]
        async with workshop() as shop:
            _log.info("building the image of %s (once)", self._name)
            variables = await lend(shop.lent)
            stages = _with_arguments(self._dockerfile.stages, variables)
            await asyncio.to_thread(self._lay_out, shop, stages)
            job = _job(len(bases), variables)
            try:
                config = await shop.make_disk(job, folder, [entry.path for entry in exported])
            except JobFailed as failure:
                step, start = await asyncio.to_thread(_last_step, failure.log, stages)
                subject = self._place(step) if step else f"{self._name}: the build"
                faults = await asyncio.to_thread(self._context.script_faults, str(step or ""))
                cause = "; ".join([failure.cause, *faults[:3]])
                raise BuildError(f"{subject} {cause}", _output(failure.log, start)) from None
        own = ascii((self._dockerfile.content, [base.env for base in bases]))
        borrowed = {name: value for name, value in variables.items() if value not in own}
        env = [pair for pair in config.get("Env") or () if not is_borrowed(pair, borrowed)]
        await seal(folder, config | {"Env": env})

    def _lay_out(self, shop: Workshop, stages: _Stages) -> None:
        steps = (step for part in (self._dockerfile.preamble, *stages) for step in part)
        (shop.site / "Dockerfile").write_text("".join(f"{step}\n" for step in steps), "utf-8")
        (heredocs := shop.lent / Path(HEREDOCS).relative_to(LENT)).mkdir()
        for name, content in self._dockerfile.heredocs.items():
            (heredocs / name).parent.mkdir()
            (heredocs / name).write_text(content, "utf-8")
        (shop.site / "context").mkdir()
        if self._context.digest(copy_to=shop.site / "context") != self._context_digest:
            raise FarmError(f"{self._name}: the files that it copies changed during the run")


def _with_arguments(stages: _Stages, names: Iterable[str]) -> _Stages:
    """A RUN sees an ARG as a variable, and the image does not keep it."""
    return [
        [start, *(Instruction(start.line, "ARG", name) for name in names), *rest]
        for start, *rest in stages
    ]


def _job(bases: int, variables: dict[str, str]) -> str:
    """The values stay out of command lines, which other users of the host can read."""
    loads = [f"load /bases/{index} {base_name(index)}" for index in range(bases)]
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    arguments = [f"--build-arg={name}" for name in variables]
    return "\n".join([*loads, *exports, shlex.join([*_BUILD[:2], *arguments, *_BUILD[2:]])])


def _last_step(log: Path, stages: _Stages) -> tuple[Instruction | None, int]:
    """The step that buildah announced last, and where its output starts."""
    steps = {(i, j): step for i, stage in enumerate(stages, 1) for j, step in enumerate(stage, 1)}
    last, start = None, 0
    with log.open("rb") as file:
        for line in iter(lambda: file.readline(1 << 20), b""):
            if (match := _STEP.search(line)) and (
                at := (int(match[1] or 1), int(match[2]))
            ) in steps:
                last, start = steps[at], file.tell()
            elif line.endswith(b"COMMIT localhost/result\n"):
                last, start = None, file.tell()
    return last, start


def _output(log: Path, start: int) -> str:
    """Without buildah's repetition of the whole step."""
    text = re.sub(r'(?m)^Error: building at STEP ".*?": (?=[a-z])', "", tail(log, start))
    return re.sub(r"(?m)^subprocess exited with status \d+\n", "", text)
