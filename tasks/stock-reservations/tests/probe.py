"""Plays steps against an inventory, and reports what was refused and what each query returned."""

from stockroom import OutOfStock, StockError, UnknownOrder, dumps, loads, report

QUERIES = {"available", "on_hand", "skus"}


def play(*steps, saved):
    """A step is `report`, `reload`, or a method's name and its arguments."""
    inventory, seen = loads(saved), []
    for name, *args in steps:
        if name == "report":
            seen.append(report(inventory))
        elif name == "reload":
            inventory = loads(dumps(inventory))
        elif name in QUERIES:
            seen.append(getattr(inventory, name)(*args))
        elif refusal := change(inventory, name, args):
            seen.append(f"{name} {args[0]}: {refusal}")
    return seen


def change(inventory, name, args):
    try:
        getattr(inventory, name)(*args)
    except (StockError, ValueError) as error:
        kinds = OutOfStock, UnknownOrder, ValueError, StockError
        return next(kind.__name__ for kind in kinds if isinstance(error, kind))
    if name == "reserve":
        # The caller's dict is the caller's to reuse.
        args[1].clear()
    return None
