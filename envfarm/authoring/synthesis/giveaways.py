"""Tells whether a text gives away the change that a task asks to have undone."""

import re
from collections import Counter

from envfarm.authoring.synthesis.candidates import Candidate
from envfarm.files import Tree

# Anything shorter, such as `return x`, turns up by chance.
_LEAST_CHARS = 9
_DIFF = re.compile(r"^(@@ .* @@|diff --git |\+\+\+ \S|```\s*(diff|patch))", re.MULTILINE)
_KEYWORD = re.compile(r"^\s*(return|yield from|yield|raise|if|elif|while|assert)\b|:\s*$")


def squeezed(text: str) -> str:
    """The same however it is spaced, quoted or capitalised."""
    return re.sub(r"""[\s`'"]""", "", text).casefold()


class Giveaways:
    def __init__(self, candidate: Candidate, correct: Tree) -> None:
        self._secrets = {squeezed(text) for text in candidate.secrets if len(text) >= 7}
        for path, source in candidate.files.items():
            right, wrong = _lines(correct[path].data), _lines(source)
            # The faulty line is as telling as the fixed one.
            for line in (right - wrong) + (wrong - right):
                forms = {squeezed(line), squeezed(_KEYWORD.sub("", line))}
                self._secrets |= {form for form in forms if len(form) >= _LEAST_CHARS}
        self._secrets -= {"raisenotimplementederror", "notimplementederror"}

    def are_in(self, text: str) -> bool:
        plain = squeezed(text)
        return bool(_DIFF.search(text)) or any(secret in plain for secret in self._secrets)


def _lines(source: bytes) -> Counter[str]:
    lines = source.decode(errors="replace").splitlines()
    return Counter(line.partition("  #")[0].strip() for line in lines)
