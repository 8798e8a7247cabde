import signal
from http.server import BaseHTTPRequestHandler, HTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(503, "Release 41 is draining")


signal.signal(signal.SIGTERM, lambda *_: print("waiting for open invoices", flush=True))
HTTPServer(("127.0.0.1", 8080), Handler).serve_forever()
