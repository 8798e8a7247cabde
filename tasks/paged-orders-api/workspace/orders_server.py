"""GET /orders?customer=NAME[&cursor=CURSOR]"""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

ORDER_COUNTS = {"ada": 3, "bulk": 23, "Smith & Sons": 7, "new": 0}
PAGE_SIZE = 5


class Orders(BaseHTTPRequestHandler):
    requests = 0

    def do_GET(self):
        query = {key: values[0] for key, values in parse_qs(urlsplit(self.path).query).items()}
        start = int(query.get("cursor", "at+0").removeprefix("at+"))
        Orders.requests += 1
        if query.get("customer") not in ORDER_COUNTS:
            return self.reply(404, {"error": "no such customer"})
        if start and Orders.requests % 3 == 0:
            return self.reply(503, {"error": "busy; try again"})
        count, end = ORDER_COUNTS[query["customer"]], start + PAGE_SIZE
        orders = [{"id": 900 - n, "cents": 150 * n} for n in range(start, min(end, count))]
        # Pages overlap by one order.
        return self.reply(200, {"orders": orders, "next": f"at+{end - 1}" if end < count else None})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


HTTPServer(("127.0.0.1", 8080), Orders).serve_forever()
