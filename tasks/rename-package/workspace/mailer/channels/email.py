import os

from mailer.model import Mail


def format_email(message: Mail) -> str:
    sender = os.environ.get("MAILER_SENDER", "billing@example.com")
    return f"From: {sender}\nTo: {message.recipient}\nX-Mailer: mailer/2\n\n{message.body}"
