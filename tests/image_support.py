"""Small images for tests, and ways to look inside a built one."""

import hashlib
import io
import json
import os
import struct
import subprocess
import tarfile
import tempfile

from support import write_files

ON_BUSYBOX = """FROM scratch AS box
COPY --chmod=755 busybox /bin/busybox
RUN ["/bin/busybox", "--install", "-s", "/bin"]
"""
NET_RAW = 1 << 13
OWNED = {"uid": 1000, "gid": 1001, "mode": 0o600}


def dockerfile(folder, text, files=()):
    return str(write_files(folder, {"Dockerfile": text, **dict(files)}) / "Dockerfile")


def unsquashfs(*arguments):
    return subprocess.run(["unsquashfs", *arguments], capture_output=True, check=True).stdout


def text_in(image, path):
    return unsquashfs("-cat", image.disk, path).decode()


def listing(image):
    """Each path's mode and owner, as `ls` shows them, and a link's target."""
    rows = [line.split() for line in unsquashfs("-lln", image.disk).decode().splitlines()]
    return {row[5].removeprefix("squashfs-root"): " ".join(row[:2] + row[6:]) for row in rows}


def permitted_capabilities(image, path):
    with tempfile.TemporaryDirectory() as folder:
        extract = ["unsquashfs", "-dest", f"{folder}/root", image.disk, path]
        subprocess.run(["unshare", "--map-root-user", *extract], capture_output=True, check=True)
        return struct.unpack_from(
            "<2I", os.getxattr(f"{folder}/root/{path}", "security.capability")
        )[1]


def tar_of(members):
    """Each member is its content, or its content and TarInfo's attributes."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, member in members.items():
            content, attributes = member if isinstance(member, tuple) else (member, {})
            info = tarfile.TarInfo(name)
            for key, value in {"size": len(content), **attributes}.items():
                setattr(info, key, value)
            tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def docker_save(path, busybox, architecture="amd64"):
    """Writes an image of two layers, as `docker save` does."""
    version_2 = struct.pack("<5I", 0x02000001, NET_RAW, 0, 0, 0)
    capability = {"SCHILY.xattr.security.capability": version_2.decode()}
    first = {
        "bin/busybox": (busybox, {"mode": 0o755}),
        "bin/sh": (b"", {"type": tarfile.SYMTYPE, "linkname": "busybox"}),
        "bin/su": (b"su", {"mode": 0o4755}),
        "bin/ping": (b"ping", {"mode": 0o755, "pax_headers": capability}),
        "srv/own": (b"own", OWNED),
        "srv/twin": (b"", {"type": tarfile.LNKTYPE, "linkname": "srv/own", **OWNED}),
        "srv/deleted": b"",
    }
    layers = [tar_of(first), tar_of({"srv/.wh.deleted": b""})]
    config = {
        "architecture": architecture,
        "os": "linux",
        "config": {"Env": ["PATH=/bin", "PRICE=$5 a=b"], "WorkingDir": "/srv", "User": "1000:1001"},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{_sha(layer)}" for layer in layers]},
    }
    blobs = {_sha(blob): blob for blob in (json.dumps(config).encode(), *layers)}
    manifest = [{"Config": next(iter(blobs)), "RepoTags": [], "Layers": list(blobs)[1:]}]
    path.write_bytes(tar_of({**blobs, "manifest.json": json.dumps(manifest).encode()}))
    return path


def _sha(content):
    return hashlib.sha256(content).hexdigest()
