import asyncio
import shutil
from random import Random

from envfarm.farm.images.debian import pack
from image_support import unsquashfs


async def test_files_that_differ_only_in_their_ends_are_packed_whole(tmp_path):
    """Such files set off a race in mksquashfs, above all on a busy host."""
    random, tree = Random(0), tmp_path / "tree"
    tree.mkdir()
    files = {}
    for pair in range(20):
        start = random.randbytes(64).hex().encode() * 2048
        for twin in "ab":
            files[f"{pair:02}{twin}"] = start + random.randbytes(50).hex().encode() * 1000
    for name, content in files.items():
        (tree / name).write_bytes(content)
    archive = shutil.make_archive(tmp_path / "tree", "tar", tree)

    disks = [tmp_path / f"{number}.squashfs" for number in range(8)]
    await asyncio.gather(*(pack(tmp_path / archive, disk) for disk in disks))

    whole = b"".join(files.values())
    assert [disk.name for disk in disks if unsquashfs("-cat", disk, *files) != whole] == []
