from stockroom import Inventory, dumps, loads, report


def test_stock_survives_saving() -> None:
    inventory = Inventory()
    inventory.add("nut", 5)
    inventory.add("bolt", 10)
    inventory.remove("nut", 2)
    assert report(loads(dumps(inventory))) == "bolt: 10\nnut: 3"
