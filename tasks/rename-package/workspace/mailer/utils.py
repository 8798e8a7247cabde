from string import Template


def render(template: str, **values: str) -> str:
    return Template(template).substitute(values)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
