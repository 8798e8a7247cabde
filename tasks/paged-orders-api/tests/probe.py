"""Gives the running API a new customer, and reports the [id, cents] of each exported order."""

import json
from pathlib import Path

from export import fetch_orders


def export(customer, orders=None):
    counts = {} if orders is None else {customer: orders}
    Path("/opt/orders/order_counts.json").write_text(json.dumps(counts))
    return [[order["id"], order["cents"]] for order in fetch_orders(customer)]
