from stockroom.inventory import Inventory


def _line(inventory: Inventory, sku: str) -> str:
    line = f"{sku}: {inventory.on_hand(sku)}"
    reserved = inventory.reserved(sku)
    return f"{line} ({reserved} reserved)" if reserved else line


def report(inventory: Inventory) -> str:
    """One line for each SKU on the shelf."""
    return "\n".join(_line(inventory, sku) for sku in inventory.skus())
