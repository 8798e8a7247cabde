from stockroom.errors import OutOfStock, StockError, UnknownOrder
from stockroom.inventory import Inventory
from stockroom.reporting import report
from stockroom.storage import dumps, loads

__all__ = ["Inventory", "OutOfStock", "StockError", "UnknownOrder", "dumps", "loads", "report"]
