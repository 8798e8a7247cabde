"""The gateway's input checks, and its guards against the host and the guest."""

import inspect
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import asyncssh
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm import GuestError, InputError
from envfarm.farm.ssh.access import write_access
from envfarm.farm.ssh.files import GuestFiles
from envfarm.farm.ssh.settings import read_settings

KEY = asyncssh.generate_private_key("ssh-ed25519")
PUBLIC, PRIVATE = KEY.export_public_key(), KEY.export_private_key()
STATUS = {"mode": 0o100644, "inode": 1, "device": 1, "links": 1, "owner": [0, 0], "size": 1}
STATUS |= {"times": [-1, 1 << 70]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "keys: no such file"),
        (b"# nobody\n\n", "keys: should hold from 1 to 1000 keys, not 0"),
        (PUBLIC * 1001, "not 1001"),
        (PUBLIC + b"\n" + PUBLIC[:40], "keys:3: not a public key"),
        (b'environment="x" ' + PUBLIC, "keys:1: .* bad option"),
        (PRIVATE, "keys: holds a private key"),
        (PUBLIC.decode().encode("utf-16"), "keys: not UTF-8"),
    ],
    ids=["missing", "empty", "too many", "cut short", "bad option", "private", "UTF-16"],
)
def test_a_bad_key_file_is_named_but_never_quoted(tmp_path, content, message):
    if content is not None:
        (tmp_path / "keys").write_bytes(content)
    with pytest.raises(InputError, match=message) as refusal:
        read_settings(tmp_path / "keys", "127.0.0.1", 0)
    assert "AAAA" not in str(refusal.value)


@pytest.mark.parametrize(
    ("keys", "host", "port", "message"),
    [
        (None, "0.0.0.0", 0, "not a loopback address"),
        (None, "::", 0, "not a loopback address"),
        (None, "", 0, "should be an IP address"),
        (None, "localhost", 65536, "port: should be from 0 to 65535"),
        (None, "::1", "22", "port: should be from 0 to 65535"),
        (PUBLIC.decode(), "::1", 0, "the path of a file, not a key$"),
        (PRIVATE.decode(), "::1", 0, "the path of a file, not a key$"),
    ],
    ids=["any", "any v6", "empty", "high port", "text port", "public key", "private key"],
)
def test_bad_settings_are_refused(keys, host, port, message):
    with pytest.raises(InputError, match=message):
        read_settings(keys, host, port)


OPTIONS = ["from=", "command=", "permitopen=", "expiry-time=", "subject=", "restrict"]
PIECES = st.sampled_from([*OPTIONS, *'", \n:/\\', PUBLIC.decode()]) | st.text(max_size=4)


@given(pieces=st.lists(PIECES, max_size=8))
def test_any_key_file_loads_or_is_refused(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "keys"
    path.write_text("".join(pieces) + " " + PUBLIC.decode())
    with suppress(InputError):
        assert read_settings(path, "localhost", 0).keys


def test_openssh_reads_the_config_whatever_the_folder_is_called(tmp_path):
    (folder := tmp_path / 'it\'s 100% "odd"').mkdir()
    access = write_access(folder, "::1", 2222, PUBLIC, PRIVATE)
    shown = subprocess.run(f"{access.command} -G", shell=True, capture_output=True, text=True)
    assert f"userknownhostsfile {access.known_hosts}\n" in shown.stdout
    assert "stricthostkeychecking true\n" in shown.stdout


def test_every_operation_of_the_hosts_sftp_server_is_replaced_or_refused():
    operations = inspect.getmembers(asyncssh.SFTPServer, inspect.isfunction)
    inherited = {name for name, _ in operations if name[0] != "_"} - set(vars(GuestFiles))
    harmless = {"convert_attrs", "format_longname", "reverse_map_path"}
    assert inherited <= harmless | {"lock", "unlock", "open56"}
    with pytest.raises(asyncssh.SFTPOpUnsupported):
        GuestFiles(None, None).open56(b"anything", 0, 0, asyncssh.SFTPAttrs())


def files_of_a_guest_that_says(**replies):
    async def call(operation, data, **arguments):
        if isinstance(reply := replies[operation], OSError):
            raise reply
        return reply

    link = SimpleNamespace(call_as_user=call, context=SimpleNamespace(workspace="/workspace"))
    return GuestFiles(None, SimpleNamespace(link=link))


async def test_what_a_guest_says_of_its_files_is_checked():
    files = files_of_a_guest_that_says(
        file_names=({}, b"../up\0plain\0..\0/root\0"),
        file_statuses=({"statuses": [STATUS] * 9}, b""),
        file_status=(STATUS | {"size": -1}, b""),
        file_remove=OSError(2, "gone\nC0644 1 planted"),
    )
    entries = [entry async for entry in files.scandir(b".")]
    assert [entry.filename for entry in entries] == [b".", b"..", b"plain"]
    assert (entries[2].attrs.atime, entries[2].attrs.mtime) == (0, 2**32 - 1)
    with pytest.raises(GuestError):
        await files.stat(b"a")
    with pytest.raises(OSError, match="No such file or directory"):
        await files.remove(b"a")
    with pytest.raises(OSError, match="limit of 100000"):
        await anext(files_of_a_guest_that_says(file_names=({}, b"a\0" * 100_000)).scandir(b"."))
