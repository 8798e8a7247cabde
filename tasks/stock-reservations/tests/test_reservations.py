import pytest
from stockroom import Inventory, OutOfStock, StockError, UnknownOrder, dumps, loads, report


@pytest.fixture
def inventory():
    inventory = Inventory()
    inventory.add("nut", 5)
    inventory.add("bolt", 10)
    inventory.reserve("first", {"bolt": 4})
    return inventory


def test_reservations_add_up(inventory):
    inventory.reserve("second", {"bolt": 6})
    assert (inventory.on_hand("bolt"), inventory.available("bolt")) == (10, 0)
    assert inventory.available("washer") == 0
    assert report(inventory) == "bolt: 10 (10 reserved)\nnut: 5"


@pytest.mark.parametrize(
    ("order", "items", "error"),
    [
        ("second", {"nut": 1, "bolt": 7}, OutOfStock),
        ("second", {"nut": 1, "washer": 1}, OutOfStock),
        ("second", {"nut": 1, "bolt": 0}, ValueError),
        ("first", {"nut": 1}, ValueError),
    ],
)
def test_a_refused_reservation_changes_nothing(inventory, order, items, error):
    with pytest.raises(error):
        inventory.reserve(order, items)
    assert report(inventory) == "bolt: 10 (4 reserved)\nnut: 5"
    inventory.reserve("second", {"nut": 5})


def test_the_callers_dict_is_not_kept(inventory):
    items = {"nut": 2}
    inventory.reserve("second", items)
    items["nut"] = 5
    inventory.fulfil("second")
    assert (inventory.on_hand("nut"), inventory.available("nut")) == (3, 3)


@pytest.mark.parametrize(("close", "left"), [("release", 10), ("fulfil", 6)])
def test_an_order_closes_once(inventory, close, left):
    getattr(inventory, close)("first")
    assert report(inventory) == f"bolt: {left}\nnut: 5"
    with pytest.raises(UnknownOrder) as caught:
        getattr(inventory, close)("first")
    assert isinstance(caught.value, StockError)
    inventory.reserve("first", {"bolt": left})


def test_remove_leaves_reserved_stock(inventory):
    with pytest.raises(OutOfStock):
        inventory.remove("bolt", 7)
    with pytest.raises(ValueError):
        inventory.remove("bolt", 0)
    inventory.remove("bolt", 6)
    inventory.fulfil("first")
    assert inventory.skus() == ["nut"]


def test_reservations_survive_saving(inventory):
    inventory.reserve("second", {"bolt": 1, "nut": 5})
    loaded = loads(dumps(inventory))
    loaded.release("first")
    assert report(loaded) == "bolt: 10 (1 reserved)\nnut: 5 (5 reserved)"


def test_old_files_load():
    assert loads('{"stock": {"bolt": 3}}').available("bolt") == 3
