from dataclasses import dataclass


@dataclass(frozen=True)
class Mail:
    recipient: str
    body: str
