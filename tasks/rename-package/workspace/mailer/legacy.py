from mailer.model import Mail


def format_fax(message: Mail) -> str:
    return f"FAX {message.recipient}\f{message.body.upper()}"
