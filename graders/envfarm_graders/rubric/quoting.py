r"""Puts untrusted text in a prompt so that it stays data.

Each quoted line starts with `| `, and nothing in it can start another line. So there is no closing
delimiter to forge.
"""

import re

MARGIN = "| "

# Servers turn a chat template's control tokens into real ones wherever the text has them, and do
# not say which they are. These are their shapes: <|im_end|>, </s>, <start_of_turn>, [INST], ]~b].
_OPENS_CONTROL_TOKEN = re.compile(
    r"""[<\uff1c\ufe64] (?= [|\uff5c] | [^\s<>]{1,64} [>\uff1e\ufe65] )
      | \[ (?= /?[a-z]?[A-Z]{3}[A-Z_]{0,40}\] | e~\[ )
      | \] (?= ~!?b )""",
    re.VERBOSE,
)


def quote(text: str) -> str:
    unprintable = (char for char in set(text) if not char.isprintable() and char not in "\n\t")
    visible = text.translate({ord(char): ascii(char)[1:-1] for char in unprintable})
    inert = _OPENS_CONTROL_TOKEN.sub(r"\g<0>\\", visible)
    return MARGIN + inert.removesuffix("\n").replace("\n", f"\n{MARGIN}") + "\n"
