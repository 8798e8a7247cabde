"""Real guests and real servers. test_sealed.py runs this in a network namespace of its own."""

import asyncio
import errno
import hashlib
import logging
import os
import random
import subprocess
import uuid
import zipfile
from contextlib import AsyncExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

from envfarm import Attempt, Farm, FarmError, GuestError
from envfarm.episode import Episode
from envfarm.farm import dialer, egress
from envfarm.farm.dialer import Dialer, Refused
from network.made_up_internet import (
    CLOSED,
    CUT,
    ECHO,
    GREET,
    LINK_LOCAL,
    OTHER_GREET,
    OTHER_PUBLIC,
    OWN_BY_ROUTE,
    OWN_PRIVATE,
    OWN_PUBLIC,
    PRIVATE,
    PUBLIC,
    made_up_internet,
)
from support import add_task, until, write_files

pytestmark = pytest.mark.vm

REFUSED, UNKNOWN, NO_ROUTE = (
    "Connection refused",
    "Name or service not known",
    "Network is unreachable",
)
FORKS = pytest.mark.parametrize("farm", ["auto"], indirect=True)


def pytest_generate_tests(metafunc):
    if "farm" in metafunc.fixturenames and not metafunc.definition.get_closest_marker(
        "parametrize"
    ):
        backends = metafunc.config.getoption("backend") or ["auto", "process"]
        metafunc.parametrize("farm", backends, indirect=True, scope="session")


@pytest.fixture(scope="session", autouse=True)
def made_up(tmp_path_factory):
    with made_up_internet(tmp_path_factory.mktemp("internet")) as internet:
        yield internet


@pytest.fixture
def internet(made_up):
    made_up.lookups.clear()
    made_up.greeted.clear()
    return made_up


@pytest.fixture(scope="session")
async def farm(made_up, request):
    if request.param == "process" and not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("this user cannot open /dev/net/tun")
    async with Farm(request.param, warm=0) as farm:
        await farm.snapshot("python")
        yield farm


async def online(farm, *rules):
    return await farm.snapshot(add_task(network={"rollout": list(rules)}))


async def reach(vm, targets):
    """What each `host` or `host:port` says, or why it cannot be reached."""
    paths = [t.replace(":", "/") if ":" in t else f"{t}/{GREET}" for t in targets]
    script = 'for t; do { read -r said <"/dev/tcp/$t" || echo $said; } 2>&1; said=; echo @; done'
    output = (await vm.exec(["bash", "-c", script, "-", *paths])).stdout.decode()
    answers = [part.strip().split("\n")[0].rpartition(": ")[2] for part in output.split("@")]
    return dict(zip(targets, answers, strict=False))


async def expect(vm, outcomes):
    assert await reach(vm, list(outcomes)) == outcomes


async def expect_no_network(vm):
    assert (await vm.exec("grep -c : /proc/net/dev; cat /etc/resolv.conf")).stdout == b"1\n"
    await expect(vm, {PUBLIC: NO_ROUTE, OWN_PUBLIC: NO_ROUTE})


async def test_there_is_no_network_by_default(vm):
    await expect_no_network(vm)


async def test_an_allow_list_reaches_what_it_names_and_nothing_else(farm, internet, caplog):
    caplog.set_level(logging.DEBUG, "envfarm.farm.egress")
    rules = ("PyPI.test.", "*.cdn.test", f"other.test:{OTHER_GREET}", "mirror.test", "six.test")
    async with farm.restore(await online(farm, *rules)) as vm:
        reached = ["pypi.test", "PYPI.test.", "a.cdn.test", "six.test"]
        await expect(vm, dict.fromkeys([*reached, f"other.test:{OTHER_GREET}"], "outside"))
        await expect(vm, dict.fromkeys(["other.test", PUBLIC, f"pypi.test:{CLOSED}"], REFUSED))
        unknown = [
            "secret.pypi.test",
            "cdn.test",
            "private.cdn.test",
            "mirror.test",
            "host.internal",
        ]
        await expect(vm, dict.fromkeys(unknown, UNKNOWN))
    assert len(internet.greeted) == 5
    assert not {"secret.pypi.test", "cdn.test"} & set(internet.lookups)
    assert "refused a lookup of 'secret.pypi.test': no rule allows it" in caplog.text


async def test_open_egress_reaches_global_addresses_but_not_the_host_or_its_neighbours(
    farm, internet
):
    async with farm.restore(await online(farm, "*")) as vm:
        await expect(vm, dict.fromkeys(["pypi.test", OTHER_PUBLIC], "outside"))
        addresses = [OWN_PUBLIC, OWN_PRIVATE, OWN_BY_ROUTE, PRIVATE, LINK_LOCAL, "127.0.0.1"]
        await expect(vm, dict.fromkeys([*addresses, "198.18.0.1"], REFUSED))
        names = [f"{name}.test" for name in ("own", "loop", "zero", "mapped", "link", "mirror")]
        await expect(vm, dict.fromkeys([*names, "host.internal", "missing.test"], UNKNOWN))
    assert internet.greeted == ["outside"] * 2


async def test_the_host_and_link_local_addresses_are_reached_when_named(farm):
    rules = (f"host.internal:{GREET}", OWN_PUBLIC, "169.254.77.0/24", "10.9.0.0/16", "*.test")
    async with farm.restore(await online(farm, *rules)) as vm:
        await expect(vm, {"mirror.test": "outside", "own.test": "host"})
        await expect(vm, {"host.internal": "host", OWN_PUBLIC: "host", OWN_PRIVATE: REFUSED})
        await expect(vm, {LINK_LOCAL: "outside", PRIVATE: "outside", "loop.test": UNKNOWN})


async def test_another_vm_is_out_of_reach_even_through_a_port_forwarded_on_the_host(farm):
    async def forward(reader, writer):
        writer.write(await neighbour.read("secret"))
        writer.close()

    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(await asyncio.start_server(forward, "0.0.0.0"))
        port = server.sockets[0].getsockname()[1]
        named = await online(farm, f"host.internal:{port}")
        neighbour = await stack.enter_async_context(farm.restore(named))
        await neighbour.write("secret", b"secret")
        await expect(neighbour, {f"host.internal:{port}": "secret", "host.internal": REFUSED})
        vm = await stack.enter_async_context(farm.restore(await online(farm, "*", "10.0.0.0/8")))
        hosts = [OWN_PUBLIC, OWN_PRIVATE, "127.0.0.1", "198.18.0.2"]
        await expect(vm, {f"{host}:{port}": REFUSED for host in hosts})


async def test_a_name_that_changes_its_address_is_checked_again_and_then_used_as_checked(internet):
    internet.names["flip.test"] = [PUBLIC, "127.0.0.1", PUBLIC, "127.0.0.1"]
    flips = Dialer(["flip.test"])
    await flips.find("flip.test", None)
    with pytest.raises(Refused, match="an address of the host"):
        await flips.connect("flip.test", GREET)
    with await flips.connect("flip.test", GREET) as connection:
        assert connection.getpeername()[0] == PUBLIC


async def test_no_spelling_of_the_host_gets_past_open_egress(internet):
    numbers = ["127.1", "2130706433", "0x7f.0.0.1", "0177.0.0.1", "0", "0.0.0.0", "::", "::1"]
    others = [f"::ffff:{OWN_PUBLIC}", "2a00:1::1", "localhost", "HOST.internal.", "", "a\0b", "é"]
    for host in numbers + others:
        with pytest.raises(Refused, match="no rule"):
            await Dialer(["*"]).connect(host, GREET)
    assert internet.greeted == internet.lookups == []


async def test_each_stage_has_its_own_network(farm, internet):
    setup = [
        # A new name each time, or the snapshot would come from the cache.
        f"cat </dev/tcp/pypi.test/{GREET} >/opt/said # {uuid.uuid4()}",
        f"if cat </dev/tcp/other.test/{GREET}; then false; fi",
        "getent ahostsv4 pypi.test >/opt/address",
        f"exec 3<>/dev/tcp/pypi.test/{ECHO}; sleep 500 &",
    ]
    network = {"setup": "pypi.test", "rollout": ["other.test"], "grading": ["a.cdn.test"]}
    task = add_task(setup=setup, network=network)
    async with farm.restore(await farm.snapshot(task)) as vm:
        await until(lambda: not internet.echoing)
        assert await vm.read("/opt/said") == b"outside"
        remembered = (await vm.read("/opt/address")).split()[0].decode()
        await expect(vm, {remembered: REFUSED, "pypi.test": UNKNOWN})
        await expect(vm, {"other.test": "outside", "a.cdn.test": UNKNOWN})
    episode = Episode(id="a", task=task.name, status="finished")
    async with Attempt(task, episode, farm).vm() as vm:
        await expect(vm, {"pypi.test": UNKNOWN, "other.test": UNKNOWN, "a.cdn.test": "outside"})
    task = add_task(setup=setup, network=network | {"grading": []})
    async with Attempt(task, episode, farm).vm() as vm:
        await expect_no_network(vm)
    task = add_task(setup=setup, network={"setup": "pypi.test"})
    async with farm.restore(await farm.snapshot(task)) as vm:
        await expect_no_network(vm)


async def test_a_set_up_that_fails_says_what_the_network_refused(farm):
    setup = f"for h in other.test mirror.test; do cat </dev/tcp/$h/{GREET} || :; done; false"
    with pytest.raises(FarmError) as caught:
        await farm.snapshot(add_task(setup=setup, network={"setup": ["mirror.test"]}))
    assert str(caught.value).split("; network.setup refused a lookup of ")[1:] == [
        "'other.test': no rule allows it",
        f"'mirror.test': no rule allows {PRIVATE}, where it leads: a private address",
    ]


async def test_git_and_urllib_fetch_over_tls(farm, internet):
    source = write_files(internet.www / uuid.uuid4().hex, {"lib.py": "fetched\n"})
    publish = "git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(["sh", "-ec", f"{publish}; git update-server-info"], cwd=source, check=True)
    url, authorities = f"https://pypi.test/{source.name}", "/etc/ssl/certs/ca-certificates.crt"
    fetch = f"import urllib.request as u; print(u.urlopen('{url}/lib.py').read().decode())"
    async with farm.restore(await online(farm, "pypi.test:443")) as vm:
        # In place of the image's own authorities, so that the clients run with their defaults.
        assert b"BEGIN CERTIFICATE" in await vm.read(authorities)
        await vm.write(authorities, internet.certificate)
        result = await vm.exec(f'git clone -q {url}/.git lib; cat lib/lib.py; python3 -c "{fetch}"')
    assert result.stdout.split() == [b"fetched"] * 2, result.stderr


@pytest.mark.parametrize(
    "farm", ["process", pytest.param("auto", marks=pytest.mark.slow)], indirect=True
)
async def test_pip_installs_from_an_index(farm, internet):
    index = internet.www / uuid.uuid4().hex
    (index / "lib").mkdir(parents=True)
    with zipfile.ZipFile(index / "lib/lib-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("lib.py", "installed")
        wheel.writestr("lib-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: lib\nVersion: 1")
        wheel.writestr("lib-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("lib-1.dist-info/RECORD", "")
    # The image has no pip, so it gets the one that runs here.
    pip = Path(find_spec("pip").origin).parent
    archive = subprocess.check_output(["tar", "-c", "--exclude=*.pyc", "-C", pip.parent, "pip"])
    async with farm.restore(await online(farm, "pypi.test:443")) as vm:
        await vm.write("/opt/cert", internet.certificate)
        await vm.write("pip.tar", archive)
        result = await vm.exec(
            "tar --no-same-owner -xf pip.tar; python3 -m pip install -q --cert /opt/cert -t got lib"
            f" --disable-pip-version-check -i https://pypi.test/{index.name}; cat got/lib.py",
            timeout=500,
        )
    assert result.stdout == b"installed", result.stderr


async def test_the_process_backend_names_the_device_that_it_lacks():
    subprocess.run(["mount", "-t", "tmpfs", "none", "/dev/net"], check=True)
    try:
        async with Farm("process") as farm:
            with pytest.raises(
                FarmError, match="process backend needs to open the host's /dev/net"
            ):
                async with farm.restore(await online(farm, "*")):
                    pass
    finally:
        subprocess.run(["umount", "/dev/net"], check=True)


async def test_a_host_with_no_descriptors_left_is_the_farms_fault(farm, internet, monkeypatch):
    async def fail(address, port):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(dialer, "_connect", fail)
    async with farm.restore(await online(farm, "*")) as vm:
        with pytest.raises(FarmError, match="cannot serve a VM's network: Too many open files"):
            await reach(vm, [PUBLIC])


PROGRAM = f"""
import hashlib, random, socket, threading

def attempt(action):
    try:
        action()
    except OSError as error:
        print(type(error).__name__)

data = random.Random(0).randbytes(2 << 20)
echo = socket.create_connection(("pypi.test", {ECHO}))
threading.Thread(target=lambda: (echo.sendall(data), echo.shutdown(socket.SHUT_WR))).start()
print(hashlib.md5(echo.makefile("rb").read()).hexdigest())

cut = socket.create_connection(("pypi.test", {CUT}))
attempt(lambda: (cut.send(b"a"), cut.recv(1)))

udp = socket.socket(type=socket.SOCK_DGRAM)
udp.connect(("{PUBLIC}", 123))
attempt(lambda: (udp.send(b"a"), udp.recv(1)))

ping = socket.socket(type=socket.SOCK_RAW, proto=1)
ping.sendto(bytes([8]) + bytes(7), ("{PUBLIC}", 0))
print("ICMP", ping.recv(100)[20])
"""


async def test_megabytes_go_each_way_past_a_half_close_and_failures_show_as_failures(farm):
    async with farm.restore(await online(farm, "*")) as vm:
        result = await vm.exec(["python3", "-c", PROGRAM])
    digest = hashlib.md5(random.Random(0).randbytes(2 << 20) + b"end").hexdigest()
    failures = ["ConnectionResetError", "ConnectionRefusedError", "ICMP 3"]
    assert result.stdout.decode().splitlines() == [digest, *failures], result.stderr


async def test_connections_past_the_limit_are_refused_until_some_close(farm, internet, monkeypatch):
    monkeypatch.setattr(egress, "MAX_CONNECTIONS", 3)
    path = f"/dev/tcp/{PUBLIC}/{ECHO}"
    async with farm.restore(await online(farm, "*")) as vm:
        result = await vm.exec(f"for n in 1 2 3 4; do exec {{fd}}<>{path} && echo $n; done")
        assert result.stdout == b"1\n2\n3\n" and REFUSED in result.stderr.decode()
        await until(lambda: farm.census().running == 0 or farm.description.startswith("process"))
        assert (await vm.exec(f"until exec 3<>{path}; do :; done")).exit_code == 0
    await until(lambda: not internet.echoing)


@FORKS
async def test_a_fork_resets_its_connections_and_its_parent_keeps_them(farm, internet):
    talk = "echo go >go; cat said"
    async with farm.restore(await online(farm, "pypi.test")) as parent:
        address = (await parent.exec("getent ahostsv4 pypi.test")).stdout.split()[0].decode()
        await parent.exec(
            f"mkfifo go said; exec 3<>/dev/tcp/pypi.test/{ECHO}; trap '' PIPE;"
            " { read <go; { echo hello >&3 && head -n1 <&3; } &>said; } &>/dev/null &"
        )
        async with farm.restore(await parent.snapshot()) as child:
            assert b"reset by peer" in (await child.exec(talk)).stdout
            await expect(child, {address: "outside", "other.test": UNKNOWN})
        assert (await parent.exec(talk)).stdout == b"hello\n"
    await until(lambda: not internet.echoing)


async def test_an_idle_network_lets_a_vm_park_and_hibernate_and_a_connection_does_not(internet):
    async with Farm(memory_mib=160, warm=0) as farm, AsyncExitStack() as stack:
        vm = await stack.enter_async_context(farm.restore(await online(farm, "pypi.test")))
        await vm.exec(f"exec 3<>/dev/tcp/pypi.test/{ECHO}; sleep 500 &")
        await vm.link.call("adopt")
        await asyncio.sleep(0.5)
        assert farm.census().parked == 0
        await vm.exec("pkill sleep")
        await until(lambda: farm.census().parked == 1)
        while not farm.census().hibernated:
            other = await stack.enter_async_context(farm.restore(await farm.snapshot("python")))
            await other.exec("true")
        await expect(vm, {"pypi.test": "outside"})


@FORKS
async def test_a_task_that_takes_its_interface_down_loses_only_its_network(farm):
    async with farm.restore(await online(farm, "*")) as vm:
        await vm.exec("echo 0 >/sys/class/net/eth0/flags; rm /etc/resolv.conf; mkfifo $_")
        await expect(vm, {PUBLIC: NO_ROUTE})
        async with farm.restore(await vm.snapshot()) as fork:
            await expect(fork, {"pypi.test": "outside"})


@FORKS
async def test_a_malformed_request_ends_the_vm_as_the_guests_fault(farm, internet, monkeypatch):
    async with farm.restore(await online(farm, "*")) as vm:
        poll = vm.link.poll

        async def corrupt(operation, *arguments, **keys):
            header, payload = await poll(operation, *arguments, **keys)
            return header | {"port": 65536 + GREET}, payload

        monkeypatch.setattr(vm.link, "poll", corrupt)
        with pytest.raises(GuestError, match="malformed"):
            await reach(vm, ["pypi.test"] * 2)
    assert internet.greeted == []
