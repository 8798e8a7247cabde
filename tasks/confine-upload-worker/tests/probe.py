"""Asks the kernel, and not a config file, what the machine allows."""

import errno
import os
import pwd
import socket
import subprocess
from pathlib import Path

UPLOADS, RELEASES, JAIL = Path("/srv/uploads"), Path("/srv/releases"), Path("/srv/jail/releases")
FLAGS = {"nodev": os.ST_NODEV, "noexec": os.ST_NOEXEC, "nosuid": os.ST_NOSUID}


def observe(what, *arguments):
    return globals()[what](*arguments)


def uploads():
    return {str(path): _describe(path) for path in [UPLOADS, *UPLOADS.rglob("*")]}


def volume():
    status = os.statvfs(UPLOADS)
    kind = subprocess.check_output(["stat", "-fc", "%T", UPLOADS], text=True).strip()
    flags = [name for name, flag in FLAGS.items() if status.f_flag & flag]
    return [kind, status.f_blocks * status.f_frsize, *flags]


def deploy(name, text):
    """What the jail shows of a new file, and how writing to it there ends."""
    (RELEASES / name).write_text(text)
    return [(JAIL / name).read_text(), _outcome((JAIL / name).write_text, "changed")]


def listen(*ports):
    os.seteuid(pwd.getpwnam("worker").pw_uid)
    try:
        return [_outcome(socket.create_server, ("127.0.0.1", port)) for port in ports]
    finally:
        os.seteuid(0)


def _describe(path):
    content = path.read_text().strip() if path.is_file() else "folder"
    return f"{path.owner()}:{path.group()} {path.stat().st_mode & 0o7777:o} {content}"


def _outcome(action, argument):
    try:
        action(argument)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "allowed"
