"""Turns a built image back into one that buildah can start from."""

import asyncio
import hashlib
import json
from functools import partial
from pathlib import Path

from envfarm import cache
from envfarm.farm.images.image import ARCHITECTURE, DISK, Image, file_digest
from envfarm.farm.images.workshop import BuildError, JobFailed, tail, workshop

_FORMAT = 1
_TYPE = "application/vnd.docker"
# A plain user cannot make devices, and a VM has its own.
_JOB = f"""
unsquashfs -quiet -no-progress -dest /site/work/tree -excludes /bases/0/{DISK} dev
mkdir -p /site/work/tree/dev
tar --create --file /out/layer --numeric-owner --xattrs --xattrs-include='*' \
  --xattrs-exclude='*.selinux' --directory /site/work/tree .
"""


async def as_base(image: Image) -> cache.Entry:
    """One uncompressed layer, in the layout of skopeo's `dir:`."""
    key = cache.key(_FORMAT, image.digest, image.oci_config)
    return await cache.entry("bases", key, partial(_export, image))


async def _export(image: Image, folder: Path) -> None:
    async with workshop() as shop:
        try:
            await shop.run(_JOB, folder, [image.disk.parent])
        except JobFailed as failure:
            raise BuildError(f"unpacking a base image {failure.cause}", tail(failure.log)) from None
    digest = await asyncio.to_thread(file_digest, folder / "layer")
    layer = _describe((folder / "layer").rename(folder / digest), "rootfs.diff.tar")
    config = {
        "architecture": ARCHITECTURE,
        "os": "linux",
        "created": "1970-01-01T00:00:00Z",
        "config": image.oci_config,
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        "history": [{"created": "1970-01-01T00:00:00Z"}],
    }
    content = json.dumps(config).encode()
    (path := folder / hashlib.sha256(content).hexdigest()).write_bytes(content)
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_TYPE}.distribution.manifest.v2+json",
        "config": _describe(path, "v1+json", "container.image"),
        "layers": [layer],
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))


def _describe(blob: Path, form: str, kind: str = "image") -> dict[str, object]:
    size, digest = blob.stat().st_size, f"sha256:{blob.name}"
    return {"mediaType": f"{_TYPE}.{kind}.{form}", "size": size, "digest": digest}
