"""The SSH gateway, through OpenSSH and paramiko. asyncssh sends what those two cannot."""

import asyncio
import hashlib
import os
import random
import shlex
import signal
import socket
import stat
from asyncio import to_thread
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager

import asyncssh
import paramiko
import pytest

from envfarm import FarmError, InputError
from support import until, write_files

pytestmark = pytest.mark.vm

BINARY = random.Random(0).randbytes(5 << 20)
# Answers each connection, once the other side has finished, with its bytes in reverse.
REVERSER = """perl -MSocket -e '$| = 1; socket(S, AF_INET, SOCK_STREAM, 0);
bind(S, sockaddr_in(7001, INADDR_LOOPBACK)) && listen(S, 5) or die; print "up\\n"; undef $/;
while (accept(C, S)) { print C scalar reverse <C>; close C }'"""


@pytest.fixture
async def access(vm):
    async with vm.ssh() as access:
        yield access


async def openssh(program, access, *arguments, stdin=b"", cwd=None):
    options = ["-F", access.config, "-oBatchMode=yes", "-oIdentityAgent=none"]
    process = await asyncio.create_subprocess_exec(
        program, *options, *arguments, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=cwd
    )
    stdout, stderr = await process.communicate(stdin)
    return process.returncode, stdout, stderr


@asynccontextmanager
async def paramiko_client(access, **login):
    with paramiko.SSHClient() as client:
        client.load_system_host_keys(str(access.known_hosts))
        login = login or {"key_filename": str(access.key)}
        place = access.host, access.port, "root"
        await to_thread(client.connect, *place, allow_agent=False, look_for_keys=False, **login)
        yield client


def asyncssh_client(access):
    files = {"known_hosts": str(access.known_hosts), "client_keys": [access.key]}
    nothing = dict.fromkeys(["config", "agent_path", "gss_host", "x509_trusted_certs", "encoding"])
    return asyncssh.connect(access.host, access.port, username="root", **files, **nothing)


def read_until(channel, marker):
    seen = b""
    while marker not in seen:
        data = channel.recv(1 << 16)
        assert data, seen
        seen += data
    return seen


async def guest_waits_until(vm, condition):
    result = await vm.exec(f"until {condition}; do sleep 0.1; done")
    assert not result.timed_out, condition


async def test_the_printed_command_passes_on_input_both_outputs_and_the_status(access):
    script = shlex.quote("pwd >&2; pgrep sshd >&2; cat; exit 7")
    process = await asyncio.create_subprocess_shell(
        f"{access.command} -oIdentityAgent=none {script}", stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    assert await process.communicate(BINARY) == (BINARY, b"/workspace\n")
    assert process.returncode == 7


async def test_a_terminal_has_its_size_job_control_and_all_of_its_last_output(access):
    def use(client):
        channel = client.invoke_shell("vt100", width=100, height=30)
        channel.settimeout(120)
        channel.sendall("echo $TERM $(stty size)\n")
        read_until(channel, b"vt100 30 100")
        channel.resize_pty(50, 20)
        # One program prints and sleeps: bash loses a Ctrl-C that comes just before an exec.
        channel.sendall("perl -e 'print `stty size`; sleep 600'\n")
        read_until(channel, b"20 50")
        channel.sendall("\x03")
        read_until(channel, b"# ")
        channel.sendall("echo got $?; sleep 600 & seq 20000; exit 5\n")
        return channel.makefile("rb").read(), channel.recv_exit_status()

    async with paramiko_client(access) as client:
        output, status = await to_thread(use, client)
    assert status == 5 and b"got 130" in output
    assert b"".join(b"%d\r\n" % number for number in range(1, 20001)) in output


async def test_modes_variables_and_signals_arrive_even_behind_unread_input(access):
    async with asyncssh_client(access) as client:
        modes = {asyncssh.PTY_ECHO: 0, asyncssh.PTY_VERASE: 8}
        shown = await client.run("stty", term_type="xterm", term_modes=modes)
        assert b"-echo" in shown.stdout and b"erase = ^H" in shown.stdout
        process = await client.create_process("echo $WORD; sleep 600", env={"WORD": "hi"})
        assert await process.stdout.readline() == b"hi\n"
        process.stdin.write(BINARY)
        process.send_signal("TERM")
        assert (await process.wait()).exit_status == 128 + signal.SIGTERM


async def test_a_side_that_does_not_read_holds_the_other_up(vm, access):
    def use(client):
        channel = client.get_transport().open_session()
        channel.exec_command("head -c 64M /dev/zero; touch wrote-it-all; sleep 600")
        channel.settimeout(1)
        with pytest.raises(TimeoutError):
            channel.sendall(bytes(16 << 20))
        return channel

    async with paramiko_client(access) as client:
        channel = await to_thread(use, client)
        written = "awk '/wchar/ {print $2}' /proc/$(pgrep -x head)/io"
        await guest_waits_until(vm, f'a=$({written}); sleep 0.3; [ "$a" = "$({written})" ]')
        assert int((await vm.exec(written)).stdout) < 8 << 20
        channel.close()


async def test_paramiko_has_every_file_operation(vm, access):
    def use(sftp):
        sftp.mkdir("dir", 0o750)
        with sftp.open("dir/é", "w+x") as file:
            file.write(b"0123456789")
            file.seek(4)
            file.write(b"xx")
            file.truncate(8)
            file.seek(2)
            assert (file.read(), file.stat().st_size) == (b"23xx67", 8)
        with sftp.open("dir/é", "a") as file:
            file.write(b"!")
        sftp.chmod("dir/é", 0o600)
        sftp.utime("dir/é", (1000, 2000))
        sftp.symlink("dir/é", "link")
        assert (sftp.readlink("link"), sftp.normalize("link")) == ("dir/é", "/workspace/dir/é")
        assert stat.S_ISLNK(sftp.lstat("link").st_mode) and sftp.stat("link").st_mtime == 2000
        sftp.open("other", "w").close()
        with pytest.raises(OSError, match="exists"):
            sftp.rename("dir/é", "other")
        sftp.posix_rename("dir/é", "other")
        sftp.rename("other", "final")
        assert sftp.stat("dir").st_mode == stat.S_IFDIR | 0o750
        sftp.rmdir("dir")
        sftp.remove("link")
        assert sorted(sftp.listdir("/tmp/many"), key=int) == list(map(str, range(300)))

    await vm.exec("mkdir /tmp/many; cd /tmp/many; touch {0..299}")
    async with paramiko_client(access) as client:
        await to_thread(lambda: use(client.open_sftp()))
    listing = await vm.exec("stat -c '%n %a %Y' *; cat final")
    assert listing.stdout == b"final 600 2000\n0123xx67!"


async def test_sftp_reaches_no_host_file_and_nothing_that_could_block(vm, access, tmp_path):
    def use(sftp):
        with pytest.raises(FileNotFoundError):
            sftp.stat(str(write_files(tmp_path, {"host-only": "x"}) / "host-only"))
        for path in ("fifo", "/dev/zero", "/", "a\0b", "x" * 5000):
            with pytest.raises(OSError):
                sftp.open(path)
        files = []
        with pytest.raises(OSError, match="limit of 256"):
            files.extend(sftp.open("/etc/passwd") for _ in range(300))
        for file in files:
            file.close()
        assert sftp.open("/etc/hostname").read() == b"dev\n"

    await vm.exec("mkfifo fifo")
    async with paramiko_client(access) as client:
        await to_thread(lambda: use(client.open_sftp()))


async def test_openssh_sftp_moves_megabytes_both_ways(vm, access, tmp_path):
    write_files(tmp_path, {"big": BINARY})
    batch = b"put -f big\nln big hard\ncp hard copy\nget copy back\nls -l\ndf\n"
    status, stdout, stderr = await openssh("sftp", access, "-b-", "vm", stdin=batch, cwd=tmp_path)
    assert (status, stderr) == (0, b"") and b"root" in stdout
    assert (tmp_path / "back").read_bytes() == BINARY
    digest = (await vm.exec("md5sum copy")).stdout.decode()
    assert digest.startswith(hashlib.md5(BINARY).hexdigest())
    async with asyncssh_client(access) as client, client.start_sftp_client() as sftp:
        await sftp.get("big", tmp_path / "sparse")
    assert (tmp_path / "sparse").read_bytes() == BINARY


@pytest.mark.parametrize("protocol", ["-s", "-O"], ids=["sftp", "old"])
async def test_scp_copies_a_tree_there_and_back(access, tmp_path, protocol):
    files = {"run": BINARY[: 1 << 20], os.fsdecode(b"deep/\xff name"): b"odd", "empty": b""}
    (write_files(tmp_path / "tree", files) / "run").chmod(0o751)
    for ends in (("tree", "vm:"), ("vm:/workspace/tree", "back")):
        assert await openssh("scp", access, protocol, "-rp", *ends, cwd=tmp_path) == (0, b"", b"")
    assert {name: (tmp_path / "back" / name).read_bytes() for name in files} == files
    assert stat.S_IMODE((tmp_path / "back/run").stat().st_mode) == 0o751
    status, _, stderr = await openssh("scp", access, protocol, "vm:missing", tmp_path)
    assert status == 1 and b"No such file" in stderr


async def test_local_forwarding_connects_inside_the_guest_only(access):
    def use(client, host_port):
        _, stdout, _ = client.exec_command(REVERSER)
        assert stdout.readline() == "up\n"
        dial = client.get_transport().open_channel
        with dial("direct-tcpip", ("dev", 7001), ("", 0)) as channel:
            channel.sendall(b"abc")
            channel.shutdown_write()
            assert channel.makefile("rb").read() == b"cba"
        for place in (("127.0.0.1", host_port), ("127.0.0.1", 70000), ("", 1)):
            with pytest.raises(paramiko.ChannelException):
                dial("direct-tcpip", place, ("", 0))
        return stdout

    async with paramiko_client(access) as client:
        with socket.create_server(("127.0.0.1", 0)) as on_host:
            _server = await to_thread(use, client, on_host.getsockname()[1])
        data = BINARY[: 1 << 20]
        result = await openssh("ssh", access, "-W", "localhost:7001", "vm", stdin=data)
        assert result == (0, data[::-1], b"")


async def test_remote_forwarding_listens_inside_the_guest(vm, access):
    async def shout(reader, writer):
        writer.write((await reader.readline()).upper())
        writer.close()

    async with await asyncio.start_server(shout, "127.0.0.1", 0) as server:
        forward = f"7002:127.0.0.1:{server.sockets[0].getsockname()[1]}"
        script = "for w in a b; do exec 3<>/dev/tcp/127.0.0.1/7002; echo $w >&3; cat <&3; done"
        assert await openssh("ssh", access, "-R", forward, "vm", script) == (0, b"A\nB\n", b"")
    async with paramiko_client(access) as client:
        transport = client.get_transport()
        port = await to_thread(transport.request_port_forward, "localhost", 0)
        with pytest.raises(paramiko.SSHException, match="denied"):
            await to_thread(transport.request_port_forward, "localhost", port)
        await to_thread(transport.cancel_port_forward, "localhost", port)
        await guest_waits_until(vm, f"! grep -q ':{port:04X} .* 0A ' /proc/net/tcp")


async def test_only_a_named_key_gets_in(vm, tmp_path):
    good, bad = paramiko.ECDSAKey.generate(), paramiko.ECDSAKey.generate()
    line = f"no-port-forwarding {good.get_name()} {good.get_base64()} me"
    write_files(tmp_path, {"keys": f"\ufeff# mine\r\n\r\n{line}\r\n"})
    async with vm.ssh(authorized_keys=tmp_path / "keys") as access:
        assert (access.host, access.key) == ("127.0.0.1", None)
        async with paramiko_client(access, pkey=good) as client:
            with pytest.raises(paramiko.SSHException, match="denied"):
                await to_thread(client.get_transport().request_port_forward, "localhost", 0)
        with pytest.raises(paramiko.AuthenticationException):
            await paramiko_client(access, pkey=bad).__aenter__()
        with pytest.raises(paramiko.BadAuthenticationType) as refusal:
            await paramiko_client(access, password="root").__aenter__()
        assert refusal.value.allowed_types == ["publickey"]
        with pytest.raises(InputError, match="already in use"):
            await vm.ssh(port=access.port).__aenter__()


async def test_no_agent_or_unix_socket_is_forwarded(access, tmp_path):
    with socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX):
        async with asyncssh_client(access) as client:
            with pytest.raises(asyncssh.ChannelOpenError):
                await client.open_unix_connection(str(tmp_path / "s"))
            with pytest.raises(asyncssh.ChannelListenError):
                await client.start_unix_server(lambda: None, str(tmp_path / "made"))
            with pytest.raises(asyncssh.ChannelOpenError):
                await client.run(subsystem="other")
    assert not (tmp_path / "made").exists()


async def test_a_client_that_leaves_takes_its_programs_files_and_listeners_along(vm, access):
    await vm.write("held", b"")
    # A write lease is granted only while nobody else has the file open.
    is_free = "perl -e 'open F, q(<held); exit !fcntl F, 1024, 1'"
    async with asyncssh_client(access) as client:
        script = "trap 'touch hung-up-$0; exit' HUP; echo up; sleep 600 & wait"
        for name, terminal in (("channel", None), ("pipes", None), ("terminal", "xterm")):
            command = f"exec bash -c {shlex.quote(script)} {name}"
            process = await client.create_process(command, term_type=terminal)
            await process.stdout.readline()
            if name == "channel":
                process.close()
                await guest_waits_until(vm, "[ -e hung-up-channel ]")
        await client.start_server(lambda *_: None, "localhost", 7003)
        _file = await (await client.start_sftp_client()).open("held", "r+")
        assert (await vm.exec(is_free)).exit_code == 1
        client.abort()
    await guest_waits_until(vm, "[ -e hung-up-pipes -a -e hung-up-terminal ] && ! pgrep -x sleep")
    await guest_waits_until(vm, f"! grep -q :{7003:04X} /proc/net/tcp && {is_free}")


async def test_closing_the_gateway_drops_its_clients_and_its_key(vm):
    async with vm.ssh() as access:
        assert stat.S_IMODE(access.key.stat().st_mode) == 0o600
        client = await asyncssh_client(access)
        await client.create_process("sleep 600")
        reader, stranger = await asyncio.open_connection(access.host, access.port)
        await reader.readline()
    await client.wait_closed()
    await reader.read()
    stranger.close()
    assert not access.key.exists()
    await guest_waits_until(vm, "! pgrep -x sleep")


async def test_a_killed_vm_ends_its_connections_and_says_why(vm, access):
    async with paramiko_client(access) as idle:
        session = asyncio.create_task(openssh("ssh", access, "vm", "touch up; sleep 600"))
        await guest_waits_until(vm, "[ -e up ]")
        os.kill(vm.link.machine.pid, signal.SIGKILL)
        status, _, stderr = await session
        with pytest.raises(FarmError) as loss:
            await vm.exec("true")
        assert status == 255 and str(loss.value)[:30].encode() in stderr
        await until(lambda: not idle.get_transport().is_active())


@pytest.mark.needs("MEMORY_SNAPSHOTS")
async def test_a_session_outlasts_a_snapshot_and_is_hung_up_in_the_fork(farm, vm, access):
    async with asyncssh_client(access) as client:
        process = await client.create_process("echo up; exec cat")
        await process.stdout.readline()
        await client.start_server(lambda *_: None, "localhost", 7004)
        async with farm.restore(await vm.snapshot()) as fork:
            await guest_waits_until(fork, f"! pgrep -x cat && ! grep :{7004:04X} /proc/net/tcp")
        assert await process.communicate(b"still here") == (b"still here", b"")
    await until(lambda: farm.census().parked)
