"""GET /orders?customer=NAME[&cursor=CURSOR]"""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from zlib import crc32

ORDER_COUNTS = Path(__file__).with_name("order_counts.json")
PAGE_SIZE = 5


def order(customer, number):
    return {"id": crc32(f"{number} {customer}".encode()) % 100_000, "cents": 150 * (number % 4 + 1)}


class Orders(BaseHTTPRequestHandler):
    requests = 0

    def do_GET(self):
        query = {key: values[0] for key, values in parse_qs(urlsplit(self.path).query).items()}
        start = int(query.get("cursor", "at+0").removeprefix("at+"))
        Orders.requests += 1
        customer, counts = query.get("customer"), json.loads(ORDER_COUNTS.read_text())
        if customer not in counts:
            return self.reply(404, {"error": "no such customer"})
        if start and Orders.requests % 3 == 0:
            return self.reply(503, {"error": "busy; try again"})
        count, end = counts[customer], start + PAGE_SIZE
        orders = [order(customer, n) for n in range(start, min(end, count))]
        # Pages overlap by one order.
        return self.reply(200, {"orders": orders, "next": f"at+{end - 1}" if end < count else None})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


HTTPServer(("127.0.0.1", 8080), Orders).serve_forever()
