"""The KVM path, on a host that is itself one of the farm's emulated VMs."""

import subprocess
import sys

import pytest

from envfarm import Farm
from envfarm.farm import images
from envfarm.farm.backends import qemu
from envfarm.farm.runtime import get_runtime
from envfarm.farm.trees import put_tree
from envfarm.files import File
from envfarm.paths import home
from support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

HOST = images.Recipe(
    suite="bookworm", packages=["python3", "qemu-system-x86", "linux-image-cloud-amd64", "kmod"]
)
INSIDE = """
import asyncio, time
from envfarm import Farm, GuestError
from envfarm.farm import farm, images, link
from envfarm.farm.backends import qemu

# Everything is slow under two layers of virtualisation.
qemu._PROBE_SECONDS = farm._BOOT_SECONDS = 900
images.recipe_for("python").warm.clear()

async def main():
    async with Farm(vm_memory_mib=256) as inner:
        print(inner.description)
        snapshot = await inner.snapshot("python")
        async with inner.restore(snapshot) as a, inner.restore(snapshot) as b:
            assert len({await vm.read("/proc/sys/kernel/random/uuid") for vm in (a, b)}) == 2
            assert abs(int((await a.exec(["date", "+%s"])).stdout) - time.time()) < 20
            await a.exec("echo a >who; sleep 1; sleep 900 &")
            async with inner.restore(await a.snapshot()) as fork:
                forked = await fork.exec("cat who; pgrep -c sleep")
            print(forked.stdout, (await b.exec("ls")).stdout)
            try:
                await b.exec("echo c >/proc/sysrq-trigger")
            except GuestError as error:
                print(error)

asyncio.run(main())
"""


def tree(root, folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(root)): File(data=path.read_bytes()) for path in files}


async def test_a_passing_probe_leads_to_clones_and_forks_on_kvm(tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--no-compile"]
    subprocess.run([*pip, "--python-version=3.11", f"--target={tmp_path}", ROOT], check=True)
    runtime, image = await get_runtime(), await images.get_image("python")
    cached = [runtime.kernel.parent, runtime.initramfs.parent, image.disk.parent]

    monkeypatch.setattr(images, "recipe_for", lambda name: HOST)
    monkeypatch.setattr(qemu, "_EMULATED", ("-accel", "tcg", "-cpu", "max,la57=off"))
    async with Farm(vm_memory_mib=3072) as farm, farm.restore(await farm.snapshot("host")) as host:
        await put_tree(host, "/workspace", tree(tmp_path, [tmp_path]))
        await put_tree(host, "/root/.cache/envfarm", tree(home(), cached))
        await host.exec("(modprobe kvm_amd || modprobe kvm_intel) && mknod /dev/kvm c 10 232")
        result = await host.exec(["python3", "-c", INSIDE], timeout=3000)
    assert result.stdout.decode().splitlines() == [
        "QEMU microvm, on KVM",
        r"b'a\n1\n' b''",
        "the machine shut down or crashed",
    ], result.stderr.decode()
