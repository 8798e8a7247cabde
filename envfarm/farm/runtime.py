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
from envfarm.farm.architecture import architecture
from envfarm.farm.images import file_digest

_log = logging.getLogger(__name__)

_SUITE = "bookworm"
_PYTHON = "python3.11"
# In the order that they depend on each other.
_MODULES = (
    *("virtio_ring", "virtio", "virtio_mmio", "virtio_blk", "virtio_console"),
    *("vsock", "vmw_vsock_virtio_transport_common", "vmw_vsock_virtio_transport"),
    *("squashfs", "overlay", "tun"),
)
_LIBRARIES = ("libc.so.6", "libm.so.6", "libz.so.1", "libexpat.so.1", "libffi.so.8")
_PYTHON_PATTERNS = (
    f"usr/bin/{_PYTHON}",
    f"usr/lib/{_PYTHON}/*.py",
    f"usr/lib/{_PYTHON}/lib-dynload/_ctypes.*",
    f"usr/lib/{_PYTHON}/lib-dynload/_json.*",
)
_INIT = f"#!/usr/bin/{_PYTHON} -S\nfrom envfarm.guest.boot import main\nmain()\n"
_KERNEL_ARGUMENTS = (
    # The VM is the only boundary, so defences between processes inside it buy nothing.
    "quiet panic=-1 mitigations=off init_on_alloc=0 transparent_hugepage=never cryptomgr.notests"
    # To a parked guest, the host looks like a stalled CPU.
    " nowatchdog rcupdate.rcu_cpu_stall_suppress=1"
    # At fixed addresses, a program that runs again reuses its translated code.
    " norandmaps"
)


@dataclass(frozen=True)
class Runtime:
    kernel: Path
    initramfs: Path
    root: Path
    """The initramfs as a folder."""
    digest: str
    entries: tuple[cache.Entry, ...]

    @property
    def python(self) -> str:
        return f"/usr/bin/{_PYTHON}"

    @property
    def kernel_arguments(self) -> str:
        return f"console={architecture().console} {_KERNEL_ARGUMENTS}"


async def get_runtime() -> Runtime:
    return await runtime_on(await get_kernel())


async def get_kernel() -> cache.Entry:
    """With the agent's Python. This is the part that needs Debian's archive."""
    parts = (_SUITE, architecture().kernel_package, _MODULES, _LIBRARIES, _PYTHON_PATTERNS)
    return await cache.entry("kernels", cache.key(*parts), _fetch_base)


async def runtime_on(kernel: cache.Entry) -> Runtime:
    base = kernel.path
    sources = sorted((Path(__file__).parents[1] / "guest").glob("*.py"))
    digest = cache.key((base / "sha256").read_text(), _INIT, [p.read_bytes() for p in sources])
    agent = await cache.entry("agents", digest, lambda folder: _pack(base, sources, folder))
    initramfs, root = agent.path / "initramfs", agent.path / "root"
    return Runtime(base / "vmlinuz", initramfs, root, digest, (kernel, agent))


async def _fetch_base(folder: Path) -> None:
    _log.info("fetching the guest kernel from Debian (once)")
    archive = folder / "packages.tar"
    include = f"--include={architecture().kernel_package},{_PYTHON}"
    await host.run(
        [host.require("mmdebstrap"), "--variant=extract", include, _SUITE], stdout=archive
    )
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
    loader, libraries = architecture().loader, architecture().library_folder
    if name.startswith("vmlinuz-"):
        return "vmlinuz"
    if name.endswith(".ko") and name.removesuffix(".ko") in _MODULES:
        return f"root/modules/{_MODULES.index(name.removesuffix('.ko')):02}-{name}"
    if name in _LIBRARIES:
        return f"root/{libraries}/{name}"
    if path == f"{libraries}/{Path(loader).name}":
        return f"root/{loader}"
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
    # Python wants a hash seed before the kernel has any entropy, and before /dev is mounted.
    (root / "dev").mkdir()
    (root / "dev/urandom").write_bytes(bytes(64))
    await _compile_what_is_used(root, [f"envfarm.guest.{source.stem}" for source in sources])
    (folder / "initramfs").write_bytes(b"".join(_cpio(root)))


async def _compile_what_is_used(root: Path, modules: list[str]) -> None:
    """Importing the agent once writes bytecode for just the modules that it needs."""
    loader, libraries = root / architecture().loader, root / architecture().library_folder
    python = [loader, "--library-path", libraries, f"{root}/usr/bin/{_PYTHON}"]
    script = f"import {', '.join(modules)}"
    await host.run(["env", "-i", f"PYTHONHOME={root}/usr", *map(str, python), "-SPc", script])
    for path in list(root.rglob("*.py")):
        if not any(path.parent.glob(f"__pycache__/{path.stem}.*")):
            path.unlink()


def _cpio(root: Path) -> Iterator[bytes]:
    """The tree as a `newc` archive."""
    for path in sorted(root.rglob("*")):
        kind, data = (stat.S_IFDIR, b"") if path.is_dir() else (stat.S_IFREG, path.read_bytes())
        # Bytecode is only used if its source keeps the same modification time.
        yield _cpio_record(str(path.relative_to(root)), kind, int(path.stat().st_mtime), data)
    yield _cpio_record("TRAILER!!!", 0, 0, b"")


def _cpio_record(name: str, kind: int, mtime: int, data: bytes) -> bytes:
    fields = (0, kind | 0o755, 0, 0, 1, mtime, len(data), 0, 0, 0, 0, len(name) + 1, 0)
    head = b"070701" + b"".join(b"%08X" % field for field in fields) + name.encode() + b"\0"
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)
