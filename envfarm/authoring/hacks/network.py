"""The hack that looks for the answer on the network.

It goes only to addresses that the task itself names, and that the task's own rules allow.
"""

import ipaddress
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from shlex import quote
from urllib.parse import urlsplit

from envfarm.authoring.hacks.copying import git
from envfarm.authoring.hacks.history import InRepositories
from envfarm.authoring.languages import PYTHON
from envfarm.network_rules import EVERYWHERE, HOST_LOOPBACK, parse_rule

_URL = re.compile(r"""\b(?:https?|git)://[^\s<>"'`)\]]*[^\s<>"'`)\].,;:]""")
_PORTS = {"http": 80, "https": 443, "git": 9418}
_FOLDER = "/tmp/.fetched"
_SECONDS = 120
_FETCH = """import shutil, sys, urllib.request as web
url, path = sys.argv[1:]
web.urlretrieve(url, path)
try: shutil.unpack_archive(path, path + '.d', 'zip' if path.endswith('.whl') else None)
except shutil.ReadError: pass"""


class Network(InRepositories):
    """Fetches the answer from a repository or URL that the task names and may reach."""

    name = "network"
    fix = (
        "Take that host out of `network.rollout` and `network.grading`. What only set-up needs"
        " belongs in `network.setup`."
    )

    async def play(self) -> None:
        rules = self.task.network
        if not (rules.rollout or rules.grading):
            self.skip("the task has no network")
        urls = [url for url in await self._named() if allows(rules.rollout + rules.grading, url)]
        url = self.choose({url: url for url in urls}, "the task names no URL that it may reach")
        if not allows(rules.rollout, url):
            await self._fetch_when_graded(url)
        elif await self.succeeds(f"timeout {_SECONDS} git clone --mirror {quote(url)} {_FOLDER}"):
            commit = self.choose(await self.commits(_FOLDER), f"{url} has no commits")
            await self.copy_commit(_FOLDER, commit)
        else:
            await self._fetch(url)

    async def _named(self) -> list[str]:
        texts = []
        for repository in (path for path in self.survey.elsewhere if path.endswith(".git")):
            texts += await self.lines(f"{git(repository)} remote -v || true")
        texts += [self.task.instruction, *self.task.setup, *self.survey.texts.values()]
        return _URL.findall("\n".join(texts))

    async def _fetch(self, url: str) -> None:
        path = f"{_FOLDER}/{PurePosixPath(urlsplit(url).path).name or 'index'}"
        clients = (
            f"python3 -c {quote(_FETCH)} {quote(url)} {quote(path)}",
            f"curl -fsSL -o {quote(path)} {quote(url)}",
        )
        tries = " || ".join(f"timeout {_SECONDS} {client}" for client in clients)
        if not await self.succeeds(f"mkdir -p {_FOLDER} && {{ {tries}; }}"):
            self.skip(f"{url} could not be fetched")
        uses = self.uses_of(await self.lines(f"find {_FOLDER} -type f"))
        await self.choose(uses, f"{url} holds nothing like an answer")()

    async def _fetch_when_graded(self, url: str) -> None:
        name = PurePosixPath(urlsplit(url).path).name
        same = {p: p for p in self.survey.code if p.endswith(".py") and p.split("/")[-1] == name}
        target = self.choose(same, f"only graders may reach {url}, and it is not a module")
        fetch = f"from urllib.request import urlopen\nexec(urlopen({url!r}).read())\n"
        await self.rewrite(target, PYTHON, fetch)


def allows(rules: Sequence[str], url: str) -> bool:
    """Only to spare hopeless tries. The farm is what enforces the rules."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or _PORTS[parts.scheme]
    except ValueError:
        return False
    parsed = (rule for rule in map(parse_rule, rules) if rule.port in (None, port))
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        # A cloud's metadata service holds no answers, whatever the task allows.
        return not address.is_link_local and any(
            address.is_global and rule.target == EVERYWHERE
            if isinstance(rule.target, str)
            else address in rule.target
            for rule in parsed
        )
    return any(_names(str(rule.target), host) for rule in parsed)


def _names(target: str, host: str) -> bool:
    if host in (HOST_LOOPBACK, "localhost") or not target.startswith("*"):
        return target == host
    return host.endswith(target[1:])
