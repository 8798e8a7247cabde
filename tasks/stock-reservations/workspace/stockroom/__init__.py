from stockroom.errors import OutOfStock, StockError
from stockroom.inventory import Inventory
from stockroom.reporting import report
from stockroom.storage import dumps, loads

__all__ = ["Inventory", "OutOfStock", "StockError", "dumps", "loads", "report"]
