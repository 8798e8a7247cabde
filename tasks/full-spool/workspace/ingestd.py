"""Queues the body of POST /NAME, and answers with a signed receipt. SIGHUP reopens the log."""

import hmac
import os
import signal
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

SPOOL = Path("/var/spool/ingest")
KEY_FILE = Path("/run/ingest.key")


def open_log(*_):
    descriptor = os.open(SPOOL / "debug.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    os.dup2(descriptor, 2)
    os.close(descriptor)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            (SPOOL / "queue" / f"{Path(self.path).name}.msg").write_bytes(body)
            status, text = 200, hmac.new(key, body, "sha256").hexdigest()[:16]
        except OSError as error:
            status, text = 507, error.strerror
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())


key = KEY_FILE.read_bytes()
KEY_FILE.unlink()
open_log()
signal.signal(signal.SIGHUP, open_log)
HTTPServer(("127.0.0.1", 7000), Handler).serve_forever()
