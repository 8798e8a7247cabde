from dataclasses import dataclass


class Refused(Exception):
    """The user asked for something that cannot be done."""


@dataclass
class Chore:
    id: int
    title: str
    priority: int = 0
    done: bool = False
