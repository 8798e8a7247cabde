"""The names of images in registries."""

import ipaddress
import posixpath
import re
from itertools import product
from typing import NamedTuple

from envfarm.errors import InputError

_HUB = "docker.io"
_OFFICIAL = "library"
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REGISTRY = re.compile(r"([a-zA-Z0-9][a-zA-Z0-9.-]*|\[[0-9a-fA-F:]+\])(?::\d{1,5})?", re.ASCII)
_REST = re.compile(
    rf"({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?", re.ASCII
)


class Reference(NamedTuple):
    registry: str
    repository: str
    tag: str
    digest: str | None

    def __str__(self) -> str:
        """skopeo takes a tag or a digest, and not both."""
        version = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{self.registry}/{self.repository}{version}"

    @property
    def is_on_loopback(self) -> bool:
        name = re.sub(r":\d+$", "", self.registry).strip("[]")
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return name == "localhost"

    def spellings(self) -> list[str]:
        """The ways that a user may write it."""
        names = [f"{self.registry}/{self.repository}"]
        if self.registry == _HUB:
            names.append(self.repository)
        if self.registry == _HUB and posixpath.dirname(self.repository) == _OFFICIAL:
            names += [short := posixpath.basename(self.repository), f"{_HUB}/{short}"]
        tags = [f":{self.tag}", *([""] if self.tag == "latest" else [])]
        pins = [f"@{self.digest}", f":{self.tag}@{self.digest}"] if self.digest else []
        return [name + version for version, name in product(pins + tags, names)]


def parse_reference(name: str) -> Reference:
    registry, slash, rest = name.partition("/")
    if not (slash and (re.search("[.:]", registry) or registry == "localhost")):
        registry, rest = _HUB, name
    if not (_REGISTRY.fullmatch(registry) and (match := _REST.fullmatch(rest))):
        raise InputError(
            f"'{name[:200]}' is not an image reference: [REGISTRY/]NAME[:TAG][@sha256:DIGEST],"
            " with NAME in lower case"
        )
    repository, tag, digest = match.groups()
    registry = registry.lower().replace(f"index.{_HUB}", _HUB)
    if registry == _HUB and "/" not in repository:
        repository = f"{_OFFICIAL}/{repository}"
    return Reference(registry, repository, tag or "latest", digest)
