"""The closed place where buildah works. `workshop.sh` makes it."""

import asyncio
import json
import os
import re
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from envfarm.errors import FarmError
from envfarm.farm import host
from envfarm.farm.images.image import PACK_OPTIONS
from envfarm.scratch import Scratch

PACKAGES = {"buildah": "buildah", "skopeo": "skopeo"}
"""The programs that only some kinds of image need."""
MOST_HOURS = 2

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_HERE = Path(__file__).parent
_SHOWN_LINES = 30
_SHOWN_BYTES = 4000
_ADVICE = (
    "a user other than root needs user namespaces, newuidmap,"
    " and entries in /etc/subuid and /etc/subgid"
)

_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


class BuildError(FarmError):
    def __init__(self, summary: str, output: str) -> None:
        lines = output[-_SHOWN_BYTES:].strip().splitlines()[-_SHOWN_LINES:]
        self.summary, self.output = summary, "\n".join(lines)
        super().__init__(f"{summary}: {self.output}" if self.output else summary)


class JobFailed(Exception):
    def __init__(self, cause: str, log: Path) -> None:
        self.cause, self.log = cause, log


class Workshop:
    """For one job."""

    def __init__(self, site: Path) -> None:
        self.site, self.lent = site, site / "lent"
        self.lent.mkdir()

    async def run(self, job: str, out: Path, bases: Sequence[Path] = ()) -> None:
        """Raises `JobFailed`. The script `job` sees `out` at /out, and `bases` at /bases/N."""
        for index, base in enumerate(bases):
            (self.site / f"base-{index}").symlink_to(base)
        (self.site / "job.sh").write_text(job)
        # The image's users must read what is lent, whatever the umask.
        for path in (self.lent, *self.lent.rglob("*")):
            path.chmod(0o755)
        argv: list[str | Path] = [*_as_root(), "sh", _HERE / "workshop.sh", self.site, out]
        log = self.site / "log"
        try:
            async with asyncio.timeout(MOST_HOURS * 3600):
                await host.run(["env", "-i", f"PATH={_PATH}", *argv], stdout=log)
        except TimeoutError:
            raise JobFailed(f"took more than {MOST_HOURS} hours", log) from None
        except FarmError as error:
            if log.stat().st_size:
                raise JobFailed("failed", log) from None
            cause = str(error).partition(" failed: ")[2]
            raise FarmError(f"cannot make namespaces for a build: {cause}; {_ADVICE}") from None

    async def make_disk(self, job: str, out: Path, bases: Sequence[Path] = ()) -> dict[str, Any]:
        """`job` may call `load`, and makes localhost/result. Returns that image's OCI config."""
        host.require("buildah", PACKAGES["buildah"])
        pack = shlex.join(["pack", "localhost/result", *PACK_OPTIONS])
        await self.run(f"{(_HERE / 'buildah.sh').read_text()}\n{job}\n{pack}\n", out, bases)
        inspected = json.loads((self.site / "inspected.json").read_bytes())
        return dict(inspected["Docker"].get("config") or {})


@asynccontextmanager
async def workshop() -> AsyncIterator[Workshop]:
    """Waits its turn, so that a set of tasks does not start all of its builds at once."""
    host.check_platform()
    host.require("mksquashfs")
    cpus = len(os.sched_getaffinity(0))
    async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(max(2, cpus // 4))):
        site = Scratch()
        try:
            yield Workshop(site.path)
        finally:
            await asyncio.to_thread(site.remove)


def tail(log: Path, start: int = 0) -> str:
    with log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - 2 * _SHOWN_BYTES))
        return without_passwords(file.read().decode(errors="replace"))


def without_passwords(text: str) -> str:
    """A proxy's or a mirror's address may hold one."""
    return re.sub(r"://[^\s/]*@", "://***@", text)


def _as_root() -> list[str]:
    return ["unshare", "--map-auto", "--map-root-user"] if os.geteuid() else []
