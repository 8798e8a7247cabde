from dataclasses import dataclass, field


class Refused(Exception):
    """The user asked for something that cannot be done."""


@dataclass
class Chore:
    id: int
    title: str
    priority: int = 0
    done: bool = False
    after: set[int] = field(default_factory=set)
