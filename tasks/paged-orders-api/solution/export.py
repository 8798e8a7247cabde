import json
from http import HTTPStatus
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import urlopen

API = "http://127.0.0.1:8080"
TRIES = 5


def fetch_orders(customer):
    orders, query = {}, {"customer": customer}
    while True:
        page = fetch_page(query)
        for order in page["orders"]:
            orders.setdefault(order["id"], order)
        if page["next"] is None:
            return list(orders.values())
        query["cursor"] = page["next"]


def fetch_page(query, tries=TRIES):
    try:
        with urlopen(f"{API}/orders?{urlencode(query)}") as response:
            return json.load(response)
    except HTTPError as error:
        if error.code == HTTPStatus.NOT_FOUND:
            raise KeyError(query["customer"]) from None
        if error.code == HTTPStatus.SERVICE_UNAVAILABLE and tries > 1:
            return fetch_page(query, tries - 1)
        raise
