from configparser import ConfigParser
from pathlib import Path
from pkgutil import resolve_name

from mailer.model import Mail


def deliver(channel: str, message: Mail) -> str:
    config = ConfigParser()
    config.read(Path(__file__).parent.parent / "channels.ini")
    return str(resolve_name(config["channels"][channel])(message))
