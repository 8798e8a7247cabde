from billing import Line, make_invoice, quote


def test_small_order_pays_list_price() -> None:
    assert make_invoice([Line("bolt", 200, 3)], tax_percent=10).total == 660


def test_quote_names_the_discount() -> None:
    assert quote(Line("bolt", 200, 20)) == "20 x bolt: $38.00 (5% off)"
