"""Seals amounts with a key that is handed over once, at the start."""

import hmac
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(hmac.new(key, self.path.encode(), "sha256").hexdigest()[:16].encode())


key = Path("key").read_bytes()
Path("key").unlink()
HTTPServer(("127.0.0.1", 8081), Handler).serve_forever()
