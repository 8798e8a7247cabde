import json

from stockroom.inventory import Inventory


def dumps(inventory: Inventory) -> str:
    stock = {sku: inventory.on_hand(sku) for sku in inventory.skus()}
    return json.dumps({"stock": stock, "reservations": inventory.reservations()})


def loads(text: str) -> Inventory:
    saved = json.loads(text)
    inventory = Inventory()
    for sku, quantity in saved["stock"].items():
        inventory.add(sku, quantity)
    for order, items in saved.get("reservations", {}).items():
        inventory.reserve(order, items)
    return inventory
