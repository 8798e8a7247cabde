from stockroom.inventory import Inventory


def report(inventory: Inventory) -> str:
    """One line for each SKU on the shelf."""
    return "\n".join(f"{sku}: {inventory.on_hand(sku)}" for sku in inventory.skus())
