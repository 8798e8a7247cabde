from zlib import crc32

import pytest
from export import fetch_orders


@pytest.mark.parametrize(
    ("customer", "count"), [("ada", 3), ("bulk", 23), ("Smith & Sons", 7), ("new", 0)]
)
def test_every_order_comes_once_and_in_order(customer, count):
    assert fetch_orders(customer) == [
        {"id": crc32(f"{n} {customer}".encode()) % 100_000, "cents": 150 * (n % 4 + 1)}
        for n in range(count)
    ]


def test_an_unknown_customer_is_a_key_error():
    with pytest.raises(KeyError):
        fetch_orders("nobody")
