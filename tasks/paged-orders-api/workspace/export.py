import json
from urllib.request import urlopen

API = "http://127.0.0.1:8080"


def fetch_orders(customer):
    with urlopen(f"{API}/orders?customer={customer}") as response:
        return json.load(response)["orders"]
