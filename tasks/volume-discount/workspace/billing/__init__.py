from billing.invoice import Invoice, Line, make_invoice
from billing.quote import quote

__all__ = ["Invoice", "Line", "make_invoice", "quote"]
