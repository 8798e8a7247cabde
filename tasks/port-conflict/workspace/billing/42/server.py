import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from urllib.request import urlopen


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        seats = int(parse_qs(urlsplit(self.path).query)["seats"][0])
        cents = seats * json.loads(Path(__file__).with_name("rates.json").read_text())["seat"]
        with urlopen(f"http://127.0.0.1:8081/{cents}") as reply:
            seal = reply.read().decode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"release 42: {cents} cents, seal {seal}\n".encode())


HTTPServer(("127.0.0.1", 8080), Handler).serve_forever()
