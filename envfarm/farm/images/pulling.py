"""Images that skopeo fetches from a registry, or reads from an archive."""

import asyncio
import json
import logging
import re
import tarfile
from abc import abstractmethod
from functools import cached_property
from pathlib import Path

from envfarm import cache
from envfarm.errors import FarmError, InputError
from envfarm.farm import host
from envfarm.farm.images import image_map
from envfarm.farm.images.image import ARCHITECTURE, Image, seal
from envfarm.farm.images.references import Reference
from envfarm.farm.images.source import Source, Store, version_of
from envfarm.farm.images.workshop import (
    PACKAGES,
    BuildError,
    JobFailed,
    tail,
    without_passwords,
    workshop,
)
from envfarm.image_names import local_path
from envfarm.inputs import MAX_TEXT_BYTES, read_text, unreadable

_log = logging.getLogger(__name__)

ANSWER_SECONDS = 30
_FORMAT = 1
# Each lists the digests of all else in its archive. `docker save` writes both.
_INDEXES = {"manifest.json": "docker-archive", "index.json": "oci-archive"}


class _Copied(Source):
    name: str

    @abstractmethod
    async def _copy(self, site: Path) -> None:
        """Leaves the image in `site/image`."""

    async def image(self, store: Store) -> Image:
        own_digest = await asyncio.to_thread(lambda: self.own_digest)
        return await store(cache.key(_FORMAT, own_digest), self._build)

    async def _build(self, folder: Path) -> None:
        for program, package in PACKAGES.items():
            host.require(program, package)
        async with workshop() as shop:
            _log.info("fetching the image %s (once)", self.name)
            await self._copy(shop.site)
            await self._check(shop.site)
            try:
                config = await shop.make_disk("load /site/image localhost/result", folder)
            except JobFailed as failure:
                summary = f"{self.name}: unpacking {failure.cause}"
                raise BuildError(summary, tail(failure.log)) from None
        await seal(folder, config)

    async def _check(self, site: Path) -> None:
        inspect = ["inspect", "--config", f"dir:{site}/image"]
        await host.run(["skopeo", *inspect], stdout=site / "config.json")
        config = json.loads((site / "config.json").read_bytes())
        platform = f"{config.get('os')}/{config.get('architecture')}"
        if platform != f"linux/{ARCHITECTURE}":
            raise FarmError(f"{self.name}: it is for {platform}, and VMs are linux/{ARCHITECTURE}")


class Pulled(_Copied):
    """A tag is looked up once, and then means the same image for as long as it is cached."""

    def __init__(self, reference: Reference) -> None:
        self.name, self._is_local = str(reference), reference.is_on_loopback

    @property
    def own_digest(self) -> str:
        return cache.key(self.name)

    async def _copy(self, site: Path) -> None:
        source, verify = f"docker://{self.name}", f"tls-verify={str(not self._is_local).lower()}"
        try:
            # A firewall that drops packets would otherwise hold up each try for minutes.
            async with asyncio.timeout(ANSWER_SECONDS):
                await _skopeo(site, "inspect", "--raw", f"--{verify}", source)
            await _skopeo_copy(site, source, f"--src-{verify}", "--retry-times=3")
        except (FarmError, TimeoutError) as error:
            raise FarmError(
                f"cannot pull {self.name}: {str(error) or f'no answer in {ANSWER_SECONDS} s'};"
                f" to use a local image in its place, set {image_map.VARIABLE}"
            ) from None


class Archive(_Copied):
    def __init__(self, name: str) -> None:
        self.name, self._path = name, Path(local_path(name) or name).absolute()
        version_of(self._path)
        if name.startswith("oci:") and not (self._path / "index.json").is_file():
            raise InputError(f"{self._path}: not an OCI layout, as it has no index.json")

    @property
    def own_digest(self) -> str:
        return cache.key(*self._index)

    @cached_property
    def _index(self) -> tuple[str, bytes]:
        """skopeo's name for its format, and its table of contents."""
        if self.name.startswith("oci:"):
            return "oci", read_text(self._path / "index.json").encode()
        try:
            with tarfile.open(self._path) as archive:
                members = {member.name.removeprefix("./"): member for member in archive}
                for name, transport in _INDEXES.items():
                    if name in members and (file := archive.extractfile(members[name])):
                        return transport, file.read(MAX_TEXT_BYTES)
        except OSError as error:
            raise unreadable(self._path, error) from None
        except (tarfile.TarError, EOFError):
            raise InputError(f"{self._path}: not a tar archive, or not a whole one") from None
        raise InputError(f"{self._path}: not an image, as `docker save` or `skopeo copy` writes")

    async def _copy(self, site: Path) -> None:
        # skopeo would take a colon in the path for the start of a tag.
        (site / "source").symlink_to(self._path)
        try:
            await _skopeo_copy(site, f"{self._index[0]}:{site}/source")
        except FarmError as error:
            raise FarmError(f"cannot read {self.name}: {error}") from None


async def _skopeo_copy(site: Path, source: str, *options: str) -> None:
    options = ("--quiet", "--remove-signatures", *options)
    await _skopeo(site, "copy", *options, source, f"dir:{site}/image")


async def _skopeo(site: Path, *arguments: str) -> None:
    try:
        await host.run(["skopeo", "--tmpdir", site, *arguments])
    except FarmError as error:
        cause = re.sub(r'.*? level=fatal msg="(.*)"\s*', r"\1", str(error)).replace('\\"', '"')
        cause = re.sub(r'^Error parsing image name "\S*": ', "", cause)
        raise FarmError(without_passwords(cause)) from None
