from ..model import Mail
from ..utils import shorten


def format_sms(message: Mail) -> str:
    return f"{message.recipient}: {shorten(message.body, 160)}"
