class StockError(Exception):
    """A request that the state of the stockroom doesn't allow."""


class OutOfStock(StockError):
    """There are too few of an item."""


class UnknownOrder(StockError):
    """The order has no open reservation."""
