from stockroom.errors import OutOfStock


def _check_quantity(quantity: int) -> None:
    if quantity < 1:
        raise ValueError(f"quantity must be at least 1, not {quantity}")


class Inventory:
    def __init__(self) -> None:
        self._stock: dict[str, int] = {}

    def skus(self) -> list[str]:
        """The SKUs that are on the shelf, sorted."""
        return sorted(self._stock)

    def on_hand(self, sku: str) -> int:
        return self._stock.get(sku, 0)

    def add(self, sku: str, quantity: int) -> None:
        _check_quantity(quantity)
        self._stock[sku] = self.on_hand(sku) + quantity

    def remove(self, sku: str, quantity: int) -> None:
        _check_quantity(quantity)
        if quantity > self.on_hand(sku):
            raise OutOfStock(sku)
        self._stock[sku] -= quantity
        if not self._stock[sku]:
            del self._stock[sku]
