"""Finds where a case's `args` go in a bash command."""

import re

_TOKEN = re.compile(
    r"""(?P<blank>[ \t\r]+|\\\n|(?<![^\s;&|(])\#[^\n]*)
      | <<< | <<-?[ \t]*(?P<delimiter>'[^'\n]*'|"[^"\n]*"|[^\s;&|()<>]+)
      | \$'(?:\\.|[^'\\])*' | '[^']*' | "(?:\\.|[^"\\])*" | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_TAKES_NO_ARGS = re.compile(r"(?:(?<!\\)[;&|]|[;\n][ \t]*(?:fi|done|esac|\}))\Z")


def split_at_args(command: str) -> tuple[str, str]:
    """Splits after the last word of code: before any comment, or the body of a here-document."""
    end = position = 0
    delimiters: list[str] = []
    while token := _TOKEN.match(command, position):
        position = token.end()
        if token[0] == "\n":
            while delimiters:
                position = _after_body(command, position, delimiters.pop(0))
        elif not token["blank"]:
            end = position
            if token["delimiter"]:
                delimiters.append(re.sub(r"""['"\\]""", "", token["delimiter"]))
    return command[:end], command[end:]


def check_takes_args(command: str) -> None:
    if ending := _TAKES_NO_ARGS.search(split_at_args(command)[0]):
        raise ValueError(
            f"command: `args` cannot follow {ending[0].split()[-1]!r}; end it with a program's"
            """ call, as in bash -c '... "$@" ...' -"""
        )


def _after_body(command: str, start: int, delimiter: str) -> int:
    """With no closing line, the `<<` was a shift in arithmetic."""
    closing = re.compile(rf"^\t*{re.escape(delimiter)}$", re.MULTILINE).search(command, start)
    return closing.end() if closing else start
