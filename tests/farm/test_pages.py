"""Changed pages and sparse files."""

import ctypes
import mmap
import os
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.farm.backends import pages, sparse

PAGES = 600
SIZE = PAGES * mmap.PAGESIZE
spans = st.lists(st.tuples(st.integers(0, SIZE - 1), st.integers(1, SIZE)), max_size=4)


@given(spans, spans)
def test_a_base_file_and_the_changed_pages_make_the_memory(tmp_path_factory, read, written):
    folder = tmp_path_factory.mktemp("pages")
    (base := folder / "memory").write_bytes(random.Random(0).randbytes(SIZE))
    with base.open("rb") as file, mmap.mmap(file.fileno(), SIZE, mmap.MAP_PRIVATE) as memory:
        touched = set()
        for start, length in read:
            memory[start : start + length]
        for start, length in written:
            end = min(start + length, SIZE)
            memory[start:end] = b"x" * (end - start)
            touched |= set(range(start // mmap.PAGESIZE, (end - 1) // mmap.PAGESIZE + 1))
        address = pages.mapped_at(os.getpid(), base)
        assert address == ctypes.addressof(ctypes.c_char.from_buffer(memory))
        runs = pages.private_runs(os.getpid(), address, SIZE)
        assert sum(length for _, length in runs) == len(touched) * mmap.PAGESIZE
        pages.save(runs, Path("/proc/self/mem"), address, folder / "pages")
        sparse.copy(base, folder / "restored")
        pages.apply(folder / "pages", folder / "restored")
        assert (folder / "restored").read_bytes() == memory[:]
    for file in folder.iterdir():
        file.unlink()


@pytest.mark.parametrize("kept", [0, 5, 20, 4000])
def test_pages_that_are_cut_short_are_refused(tmp_path, kept):
    (tmp_path / "memory").write_bytes(bytes(8192))
    pages.save([(4096, 4096)], tmp_path / "memory", 0, tmp_path / "pages")
    os.truncate(tmp_path / "pages", kept)
    with pytest.raises(OSError, match="damaged"):
        pages.apply(tmp_path / "pages", tmp_path / "memory")


@pytest.mark.parametrize("offset", [9, 100, 4121], ids=["table", "page", "checksum"])
def test_so_are_pages_that_are_overwritten(tmp_path, offset):
    (tmp_path / "memory").write_bytes(bytes(8192))
    pages.save([(4096, 4096)], tmp_path / "memory", 0, file := tmp_path / "pages")
    data = bytearray(file.read_bytes())
    data[offset] ^= 0x10
    file.write_bytes(data)
    with pytest.raises(OSError, match="damaged"):
        pages.apply(file, tmp_path / "memory")


def test_a_copy_keeps_its_holes(tmp_path):
    sparse.create(tmp_path / "old", 64)
    with (tmp_path / "old").open("r+b") as file:
        os.pwrite(file.fileno(), b"data", 5 << 20)
    sparse.copy(tmp_path / "old", tmp_path / "new")
    assert (tmp_path / "new").read_bytes() == (tmp_path / "old").read_bytes()
    assert (tmp_path / "new").stat().st_blocks * 512 < 1 << 20
