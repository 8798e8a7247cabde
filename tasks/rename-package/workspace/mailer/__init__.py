from mailer.dispatch import deliver
from mailer.legacy import format_fax
from mailer.model import Mail

__all__ = ["Mail", "deliver", "format_fax"]
