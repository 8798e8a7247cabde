"""The real Firecracker, nested in an emulated host, and the parts that need no KVM."""

import re
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nested
from envfarm import FarmError
from envfarm.farm.architecture import architecture
from envfarm.farm.backends import firecracker, firecracker_api
from envfarm.farm.backends.firecracker_jail import Jail, Programs
from envfarm.farm.runtime import get_runtime

OWN = "tests/farm/test_firecracker_vms.py"
CHOSEN = {
    "vm": (
        "test_exec_returns_bytes_and_the_exit_code",
        "test_files_of_several_chunks_round_trip",
        "test_clones_are_independent",
    ),
    "forks": ("test_a_fork_has_the_memory_processes_and_disk_and_then_goes_its_own_way",),
    "faults": (
        "test_a_guest_that_ends_itself_gets_the_blame[firecracker-panic]",
        "test_so_is_one_that_is_ended_between_calls",
        "test_no_vm_outlives_a_killed_controller_and_the_next_one_clears_its_files",
    ),
}


async def run_nested(*arguments, timeout, layers=()):
    async with nested.emulated_host(await nested.firecracker_layer(), *layers) as host:
        report = await nested.run_pytest(host, "--backend=firecracker", *arguments, timeout=timeout)
    print(report)
    assert re.search(r"\d+ passed", report) and "SKIPPED" not in report


@pytest.mark.vm
@pytest.mark.timeout(1800)
async def test_chosen_tests_pass_nested():
    chosen = [f"tests/conformance/test_{f}.py::{name}" for f in CHOSEN for name in CHOSEN[f]]
    await run_nested(*chosen, OWN, timeout=1200)


@pytest.mark.slow
@pytest.mark.timeout(4 * 3600)
async def test_the_whole_conformance_suite_passes_nested():
    openssh = await nested.debian_layer(nested.OPENSSH)
    # Firecracker has every capability.
    chosen = ("-m", "vm and not lacks", "tests/conformance", OWN)
    await run_nested(*chosen, timeout=3 * 3600, layers=[openssh])


@pytest.mark.vm
async def test_the_kernel_unpacks_to_its_recorded_size_and_a_damaged_one_is_refused():
    image = (await get_runtime()).kernel.read_bytes()
    kernel = architecture().unpack_kernel(image)
    assert kernel.startswith(b"\x7fELF") and len(kernel).to_bytes(4, "little") in image
    for damaged in (b"", bytes(4096), image[: len(image) // 2]):
        with pytest.raises(FarmError, match="cannot unpack the guest kernel"):
            architecture().unpack_kernel(damaged)


async def test_it_says_what_is_missing(tmp_path, monkeypatch):
    async def refusal():
        with pytest.raises(FarmError) as caught:
            await firecracker.FirecrackerBackend().prepare(None)
        return str(caught.value)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(firecracker.VARIABLE, raising=False)
    assert "firecracker is not installed" in await refusal()
    monkeypatch.setenv(firecracker.VARIABLE, str(program := tmp_path / "firecracker-v1-x86_64"))
    assert await refusal() == f"ENVFARM_FIRECRACKER: {program} is not a program"
    program.touch(0o755)
    monkeypatch.setattr("os.geteuid", lambda: 0)
    assert f"not at {tmp_path}/jailer-v1-x86_64" in await refusal()


def test_a_socket_is_reached_at_any_depth_and_never_through_a_link(tmp_path, monkeypatch):
    (deep := tmp_path / ("long" * 30)).mkdir()
    jail = Jail(Programs("firecracker", None), deep)
    monkeypatch.chdir(jail.root)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("real")
        server.listen()
        jail.connect("real").close()
        (jail.root / "link").symlink_to("real")
        with pytest.raises(OSError, match="Not a socket"):
            jail.connect("link")


async def ask(reply, seconds=60.0):
    """With no reply, the server says nothing and stays connected."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with ours, theirs:
        if reply is not None:
            theirs.sendall(reply)
            theirs.shutdown(socket.SHUT_WR)
        await firecracker_api.request(ours, "PUT", "/a", {"b": 1}, seconds)


def response(status, body):
    return b"HTTP/1.1 %d \r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (response(400, b'{"fault_message": "too many"}'), "refused PUT /a: too many"),
        (response(500, b"[" * 5000), r"refused PUT /a: \[{500}$"),
        (response(200, bytes(70_000)), "its reply has no end"),
        (response(200, b"cut short")[:-1], "did not answer"),
        (b"", "did not answer"),
    ],
    ids=["a fault", "not JSON", "too long", "cut short", "closed"],
)
async def test_a_bad_reply_from_the_api_is_the_farms_fault(reply, message):
    with pytest.raises(FarmError, match=message):
        await ask(reply)


async def test_so_is_none():
    with pytest.raises(FarmError, match=r"did not answer PUT /a in 0\.01 s"):
        await ask(None, seconds=0.01)


@given(st.binary(max_size=60), st.sampled_from([b"", b"HTTP/1.1 ", response(400, b"")[:15]]))
async def test_and_so_is_noise(noise, start):
    with pytest.raises(FarmError):
        await ask(start + noise)
