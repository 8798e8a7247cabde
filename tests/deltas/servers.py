"""Real remote stores on loopback."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress

import asyncssh
import fsspec
from filelock import FileLock

from support import CACHE

LOGIN = {"password": "dummy", "allow_agent": False, "look_for_keys": False}


class Sftp:
    """It runs in a thread, as its clients block. fsspec finds the password in its configuration."""

    def __init__(self, root):
        self.root, self.port, self._connections = root, 0, []
        self.cuts = {"read": 0, "write": 0}
        """How many of the next such requests end their connection."""
        self.garbles = 0
        self._key = asyncssh.generate_private_key("ssh-ed25519")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.start()
        self.url = f"sftp://trainer@127.0.0.1:{self.port}/runs/one"

    def start(self):
        self._run(self._start())

    def stop(self):
        self._run(self._stop())

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work):
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _stop(self):
        self._server.close()
        for connection in self._connections:
            connection.abort()
            await connection.wait_closed()

    async def _start(self):
        outer = self

        class Door(asyncssh.SSHServer):
            def connection_made(self, connection):
                outer._connections.append(connection)

            def password_auth_supported(self):
                return True

            def validate_password(self, username, password):
                return password == "dummy"

        class Files(asyncssh.SFTPServer):
            def read(self, file, offset, size):
                self._cut("read")
                data = super().read(file, offset, size)
                if data and outer.garbles:
                    outer.garbles -= 1
                    return data[:-1] + bytes([data[-1] ^ 1])
                return data

            def write(self, file, offset, data):
                self._cut("write")
                return super().write(file, offset, data)

            def _cut(self, kind):
                if outer.cuts[kind]:
                    outer.cuts[kind] -= 1
                    self.connection.abort()
                    raise asyncssh.SFTPFailure("cut")

        self._server = await asyncssh.listen(
            "127.0.0.1",
            self.port,
            server_factory=Door,
            server_host_keys=[self._key],
            sftp_factory=lambda channel: Files(channel, chroot=str(self.root)),
            gss_host=None,
        )
        self.port = self._server.get_port()


@contextmanager
def s3(monkeypatch):
    """moto, with s3fs as its client. They are installed once, in a cache. Yields a bucket's URL."""
    packages = CACHE / "s3"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "s3.lock"):
        if not packages.exists():
            wanted = ["s3fs", "moto[s3]", "flask", "flask-cors"]
            pip = [sys.executable, "-m", "pip", "install", "-q", "--target", packages]
            subprocess.run([*pip, *wanted], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setattr(sys, "path", [*sys.path, str(packages)])
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": f"http://127.0.0.1:{port}"})
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    environment = os.environ | {"PYTHONPATH": str(packages)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            fsspec.filesystem("s3", skip_instance_cache=True).mkdir("bucket")
            yield "s3://bucket"
        finally:
            server.kill()


@contextmanager
def sftp(root, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "sftp", LOGIN)
    monkeypatch.setattr("envfarm_trainer.store._WAITS", (0.01,) * 3)
    root.mkdir()
    with closing(Sftp(root)) as server:
        yield server
