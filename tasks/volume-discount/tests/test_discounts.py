import pytest
from billing import Invoice, Line, make_invoice, quote

PERCENTS = {1: 0, 9: 0, 10: 5, 11: 5, 49: 5, 50: 10, 51: 10, 199: 10, 200: 15, 5000: 15}


def test_invoices_follow_the_price_list():
    for quantity, percent in PERCENTS.items():
        assert make_invoice([Line("bolt", 100, quantity)]).total == quantity * (100 - percent)


def test_quotes_follow_the_price_list():
    assert quote(Line("bolt", 200, 9)) == "9 x bolt: $18.00"
    assert quote(Line("bolt", 200, 10)) == "10 x bolt: $19.00 (5% off)"
    assert quote(Line("bolt", 200, 50)) == "50 x bolt: $90.00 (10% off)"
    assert quote(Line("vise", 1000, 200)) == "200 x vise: $1,700.00 (15% off)"


def test_lines_are_discounted_separately():
    assert make_invoice([Line("bolt", 100, 6), Line("nut", 100, 6)]).total == 1200


def test_halves_round_up():
    assert make_invoice([Line("pin", 5, 10), Line("nut", 3, 1)], 5) == Invoice(50, 3, 53)


@pytest.mark.parametrize("quantity", [0, -1])
def test_quantity_must_be_positive(quantity):
    with pytest.raises(ValueError):
        make_invoice([Line("bolt", 100, quantity)])
