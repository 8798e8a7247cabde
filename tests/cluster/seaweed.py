"""SeaweedFS from conda-forge as a real S3 server, with s3fs as its client.

It opens several ports, so it runs only in the sealed tests' namespace. `install` comes before that.
"""

import json
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import fsspec
from filelock import FileLock

from support import CACHE, wait_for

SERVER, CLIENT = CACHE / "seaweedfs", CACHE / f"s3fs-{fsspec.__version__}"
# Tests search the nodes for it, and this file reaches them with a plugin's code.
KEY, SECRET = "AKIDOFTHETESTS", secrets.token_hex(20)
PORT = 8333
ENVIRONMENT = {
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{PORT}",
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def install():
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "seaweedfs.lock"):
        if not (SERVER / "bin/weed").exists():
            assert shutil.which("micromamba"), "these tests install SeaweedFS with micromamba"
            create = ["micromamba", "create", "-qy", "-p", SERVER, "-c", "conda-forge"]
            subprocess.run([*create, "seaweedfs"], check=True)
        if not CLIENT.exists():
            pip = [sys.executable, "-m", "pip", "install", "-q", "--target", CLIENT]
            subprocess.run([*pip, f"s3fs=={fsspec.__version__}"], check=True)


class Seaweed:
    def __init__(self, folder):
        self._folder = folder
        login = {"accessKey": KEY, "secretKey": SECRET}
        identity = {"name": "tests", "credentials": [login], "actions": ["Admin", "Read", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        (folder / "data").mkdir()
        self.start()

    def start(self):
        options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=data"]
        options += ["-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.preStopSeconds=0"]
        options += ["-s3", f"-s3.port={PORT}", "-s3.config=s3.json"]
        with (self._folder / "log").open("a") as log:
            command = [SERVER / "bin/weed", "server", *options]
            self.process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        wait_for(lambda: _is_listening() or self.process.poll() is not None)
        assert self.process.poll() is None, (self._folder / "log").read_text()

    def close(self):
        self.process.kill()
        self.process.wait()


def _is_listening():
    with suppress(OSError), socket.create_connection(("127.0.0.1", PORT)):
        return True
    return False
