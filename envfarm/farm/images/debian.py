"""Root disks that mmdebstrap makes from Debian packages."""

import logging
from collections.abc import Sequence
from pathlib import Path

from envfarm import cache
from envfarm.farm import host
from envfarm.farm.images.image import DISK, PACK_OPTIONS, Image, seal
from envfarm.farm.images.source import Source, Store

_log = logging.getLogger(__name__)

_BUILD_OPTIONS = (
    "--variant=apt",
    "--dpkgopt=path-exclude=/usr/share/doc/*",
    "--dpkgopt=path-exclude=/usr/share/locale/*",
    # mmdebstrap copies both files from the host.
    '--customize-hook=rm -f "$1/etc/resolv.conf" "$1/etc/hostname"',
)
# Debian's placeholder certificate bears the name of the host that installed it.
_RENAME_CERTIFICATE = (
    '--customize-hook=key=/etc/ssl/private/ssl-cert-snakeoil.key; [ ! -e "$1$key" ] ||'
    ' chroot "$1" openssl req -x509 -key $key -subj /CN=dev -days 3650'
    " -out /etc/ssl/certs/ssl-cert-snakeoil.pem"
)
_PACK_OPTIONS = ("-tar", *PACK_OPTIONS)


class Debian(Source):
    def __init__(self, name: str, suite: str, packages: Sequence[str]) -> None:
        self._name, self._suite, self._packages = name, suite, packages

    @property
    def own_digest(self) -> str:
        return cache.key(self._suite, sorted(self._packages), _BUILD_OPTIONS, _PACK_OPTIONS)

    async def image(self, store: Store) -> Image:
        return await store(self.own_digest, self._build)

    async def _build(self, folder: Path) -> None:
        host.check_platform()
        _log.info("building the %s image from Debian packages (once)", self._name)
        mmdebstrap = host.require("mmdebstrap")
        host.require("mksquashfs")
        archive = folder / "root.tar"
        include = [f"--include={','.join(self._packages)}"] if self._packages else []
        options = (*_BUILD_OPTIONS, _RENAME_CERTIFICATE, *include)
        await host.run([mmdebstrap, *options, self._suite], stdout=archive)
        await pack(archive, folder / DISK)
        archive.unlink()
        await seal(folder, {})


async def pack(archive: Path, disk: Path) -> None:
    options = (*_PACK_OPTIONS, "-quiet", "-mem", "256M")
    await host.run([host.require("mksquashfs"), "-", disk, *options], stdin=archive)
