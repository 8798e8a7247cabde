"""What every VM boots: Debian's cloud kernel, and an initramfs with the agent and its Python."""

import asyncio
import logging
import shutil
import stat
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from envfarm import cache
from envfarm.farm import host
from envfarm.farm.images import file_digest

_log = logging.getLogger(__name__)

_SUITE = "bookworm"
_PYTHON = "python3.11"
_PACKAGES = f"linux-image-cloud-amd64,{_PYTHON}"
_LOADER = "lib64/ld-linux-x86-64.so.2"
_LIBRARY_FOLDER = "lib/x86_64-linux-gnu"
# In the order that they depend on each other.
_MODULES = (
    *("virtio_ring", "virtio", "virtio_mmio", "virtio_blk", "virtio_console"),
    *("squashfs", "overlay"),
)
_LIBRARIES = ("libc.so.6", "libm.so.6", "libz.so.1", "libexpat.so.1", "libffi.so.8")
_PYTHON_PATTERNS = (
    f"usr/bin/{_PYTHON}",
    f"usr/lib/{_PYTHON}/*.py",
    f"usr/lib/{_PYTHON}/lib-dynload/_ctypes.*",
    f"usr/lib/{_PYTHON}/lib-dynload/_json.*",
)
_INIT = f"#!/usr/bin/{_PYTHON} -S\nfrom envfarm.guest.boot import main\nmain()\n"


@dataclass(frozen=True)
class Runtime:
    kernel: Path
    initramfs: Path
    digest: str


async def get_runtime() -> Runtime:
    base_key = cache.key(_SUITE, _PACKAGES, _MODULES, _LIBRARIES, _PYTHON_PATTERNS)
    base = await cache.entry("kernels", base_key, _fetch_base)
    sources = sorted((Path(__file__).parents[1] / "guest").glob("*.py"))
    digest = cache.key((base / "sha256").read_text(), _INIT, [p.read_bytes() for p in sources])
    folder = await cache.entry("agents", digest, lambda folder: _pack(base, sources, folder))
    return Runtime(base / "vmlinuz", folder / "initramfs", digest)


async def _fetch_base(folder: Path) -> None:
    _log.info("fetching the guest kernel from Debian (once)")
    archive = folder / "packages.tar"
    argv = [host.require("mmdebstrap"), "--variant=extract", f"--include={_PACKAGES}", _SUITE]
    await host.run(argv, stdout=archive)
    await asyncio.to_thread(_unpack, archive, folder)
    (folder / "sha256").write_text(await asyncio.to_thread(file_digest, archive))
    archive.unlink()


def _unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive) as packages:
        for member in packages.getmembers():
            target = _destination(member.name.removeprefix("./"))
            if target and (content := packages.extractfile(member)):
                (folder / target).parent.mkdir(parents=True, exist_ok=True)
                (folder / target).write_bytes(content.read())
                (folder / target).chmod(0o755)


def _destination(path: str) -> str | None:
    name = path.rpartition("/")[2]
    if name.startswith("vmlinuz-"):
        return "vmlinuz"
    if name.endswith(".ko") and name.removesuffix(".ko") in _MODULES:
        return f"root/modules/{_MODULES.index(name.removesuffix('.ko')):02}-{name}"
    if name in _LIBRARIES:
        return f"root/{_LIBRARY_FOLDER}/{name}"
    if path == f"{_LIBRARY_FOLDER}/{Path(_LOADER).name}":
        return f"root/{_LOADER}"
    is_python = any(fnmatch(path, pattern) for pattern in _PYTHON_PATTERNS)
    # The agent has no use for the site hook or build data, which are links into other packages.
    return f"root/{path}" if is_python and not name.startswith(("sitec", "_sysconfig")) else None


async def _pack(base: Path, sources: list[Path], folder: Path) -> None:
    root = folder / "root"
    await asyncio.to_thread(shutil.copytree, base / "root", root)
    package = root / f"usr/lib/{_PYTHON}/envfarm/guest"
    package.mkdir(parents=True)
    for source in sources:
        shutil.copy(source, package)
    (root / "init").write_text(_INIT)
    # Importing the agent once, here, writes bytecode for just the modules that it uses.
    loader = [str(root / _LOADER), "--library-path", str(root / _LIBRARY_FOLDER)]
    python = ["env", "-i", f"PYTHONHOME={root}/usr", *loader, f"{root}/usr/bin/{_PYTHON}"]
    await host.run([*python, "-SPc", "import envfarm.guest.boot"])
    (folder / "initramfs").write_bytes(b"".join(_cpio(root)))
    shutil.rmtree(root)


def _cpio(root: Path) -> Iterator[bytes]:
    """The tree as a `newc` archive. Modules that the agent never imported are left out."""
    for path in sorted(root.rglob("*")):
        if path.suffix == ".py" and not any(path.parent.glob(f"__pycache__/{path.stem}.*")):
            continue
        kind, data = (stat.S_IFDIR, b"") if path.is_dir() else (stat.S_IFREG, path.read_bytes())
        # Bytecode is only used if its source keeps the same modification time.
        yield _cpio_record(str(path.relative_to(root)), kind, int(path.stat().st_mtime), data)
    yield _cpio_record("TRAILER!!!", 0, 0, b"")


def _cpio_record(name: str, kind: int, mtime: int, data: bytes) -> bytes:
    fields = (0, kind | 0o755, 0, 0, 1, mtime, len(data), 0, 0, 0, 0, len(name) + 1, 0)
    head = b"070701" + b"".join(b"%08X" % field for field in fields) + name.encode() + b"\0"
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)
