from stockroom.errors import OutOfStock, UnknownOrder


def _check_quantity(quantity: int) -> None:
    if quantity < 1:
        raise ValueError(f"quantity must be at least 1, not {quantity}")


class Inventory:
    def __init__(self) -> None:
        self._stock: dict[str, int] = {}
        self._held: dict[str, dict[str, int]] = {}

    def skus(self) -> list[str]:
        """The SKUs that are on the shelf, sorted."""
        return sorted(self._stock)

    def on_hand(self, sku: str) -> int:
        return self._stock.get(sku, 0)

    def add(self, sku: str, quantity: int) -> None:
        _check_quantity(quantity)
        self._stock[sku] = self.on_hand(sku) + quantity

    def remove(self, sku: str, quantity: int) -> None:
        self._check_available(sku, quantity)
        self._stock[sku] -= quantity
        if not self._stock[sku]:
            del self._stock[sku]

    def reservations(self) -> dict[str, dict[str, int]]:
        return {order: dict(items) for order, items in self._held.items()}

    def reserved(self, sku: str) -> int:
        return sum(items.get(sku, 0) for items in self._held.values())

    def available(self, sku: str) -> int:
        return self.on_hand(sku) - self.reserved(sku)

    def reserve(self, order: str, items: dict[str, int]) -> None:
        if order in self._held:
            raise ValueError(f"order {order} already has a reservation")
        for sku, quantity in items.items():
            self._check_available(sku, quantity)
        self._held[order] = dict(items)

    def release(self, order: str) -> None:
        self._close(order)

    def fulfil(self, order: str) -> None:
        for sku, quantity in self._close(order).items():
            self.remove(sku, quantity)

    def _close(self, order: str) -> dict[str, int]:
        if order not in self._held:
            raise UnknownOrder(order)
        return self._held.pop(order)

    def _check_available(self, sku: str, quantity: int) -> None:
        _check_quantity(quantity)
        if quantity > self.available(sku):
            raise OutOfStock(sku)
