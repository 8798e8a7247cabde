"""Tells the lines that stand for existing code from those that are code."""

import re

_LONGEST = 200
_DOTS = r"(?:\.{3,}|…)"
_COMMENT = re.compile(
    r"""(?: \{?/\*+ | <!-- | \{\# | \{- | \(\* | <%\# | //+ | \#+ | --+ | ;+ | %+ | \.\.\s | rem\s
          | ::\s | [*'"!]\s )
        (?P<words>.*?)
        (?: \*/\}? | --> | \#\} | -\} | \*\) | %> )?""",
    re.VERBOSE | re.IGNORECASE,
)
_KEEPS = re.compile(
    r"\b(?:existing|unchanged|unmodified|untouched|rest|remaining|remainder|same|previous|other"
    r"|original|omitted|more|keep|as before|as is|no changes?|etc|snip|code)\b"
)
_REMOVES = re.compile(r"\b(?:remov|delet|drop)")
_THINGS = (
    r"(?:code|file|content|lines?|functions?|methods?|class(?:es)?|imports?|implementation|logic"
    r"|body|tests?|module|fields|config(?:uration)?|styles|routes|cases|component|script|text)"
)
_STAYS = r"(?:(?:is|are|stays?|remains?) )?(?:unchanged|the same|as before|as is|omitted)"
_WITHOUT_DOTS = re.compile(
    rf"(?:keep )?(?:the |all |your )?(?:existing|unchanged|remaining|rest of(?: the| your)?)"
    rf"(?: \w+)? {_THINGS}(?: (?:goes )?(?:here|above|below))?(?: {_STAYS})?"
    rf"|(?:(?:the )?(?:rest|everything else|(?:other |previous )?{_THINGS}) )?{_STAYS}"
    r"|same as before|no changes(?: here| above| below)?"
)
_OPENER = r"(?:#|//|/\*|<!--|--)"
_HINTS = re.compile(
    rf"{_OPENER} ?\(?{_DOTS}|\{{ ?{_DOTS} ?\}}|\({_DOTS}\)|{_DOTS} ?(?:existing|rest of)\b"
    rf"|{_OPENER}.{{0,30}}\b(?:existing|rest of|{_STAYS})\b.{{0,30}}$"
)


def is_marker(line: str) -> bool:
    if len(text := line.strip().lower()) > _LONGEST:
        return False
    comment = _COMMENT.fullmatch(text)
    body = (comment["words"] if comment else text).strip(" \t*-=()[]<>")
    words = " ".join(re.findall(r"\w+", body))
    opens, closes = re.match(rf"{_DOTS}", body), body.endswith(("...", "…"))
    if _REMOVES.search(words):
        return False
    if not words:
        return bool(re.fullmatch(_DOTS, body)) and (bool(comment) or text in (body, "[...]"))
    if opens and closes:
        return bool(comment or _KEEPS.search(words))
    if not comment:
        return bool(opens or closes) and bool(_WITHOUT_DOTS.fullmatch(words))
    is_set_off = re.match(rf"{_DOTS}[ (\[]*(\w+)", body)
    return bool(_WITHOUT_DOTS.fullmatch(words) or (is_set_off and _KEEPS.match(words)))


def may_be_marker(line: str) -> bool:
    """Such a line is taken as text, but is not trusted to take the place of other lines."""
    text = line.strip().lower()[-_LONGEST:]
    has_dots = text.startswith(("... ", "…")) or text.endswith(("...", "…"))
    is_prose = bool(_COMMENT.match(text)) or text.startswith(("...", "…")) or ":" in text[-5:]
    return (has_dots and is_prose) or is_marker(line) or bool(_HINTS.search(text))
