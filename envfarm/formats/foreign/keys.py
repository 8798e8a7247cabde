"""What the formats' keys have in common."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from envfarm.image_names import BUNDLED_PREFIX, ImageKind, kind_of

# A container has no limits unless it sets some, and these tasks outgrow the farm's default sizes.
MEMORY_MIB = 2048
DISK_MIB = 10240

_MOST_TAGS = 200
_TAG_CHARS = 255
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?([kmg])i?b?", re.IGNORECASE)
_MIB = {"k": 1 / 1024, "m": 1, "g": 1024}


def lacking(feature: str) -> AfterValidator:
    """For a key that asks for something envfarm cannot do, unless it is empty, false or 0."""

    def check(value: Any) -> Any:
        if value:
            raise ValueError(f"envfarm does not support {feature}")
        return value

    return AfterValidator(check)


def _as_mib(size: object) -> int:
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        return math.ceil(float(match[1]) * _MIB[match[2].lower()])
    raise ValueError(f'should be a size such as "512M" or "2G" (got {repr(size)[:80]})')


def _as_reference(image: str) -> str:
    """To Docker, a bare `python` is Docker Hub's image, and no name is a file on this host."""
    if kind_of(image) == ImageKind.BUNDLED and not image.startswith(BUNDLED_PREFIX):
        return f"{image}:latest"
    if kind_of(image) not in (ImageKind.BUNDLED, ImageKind.REFERENCE):
        raise ValueError(f"should name an image in a registry (got {image[:80]!r})")
    return image


def _as_user(user: object) -> object:
    return str(user) if type(user) is int else user


Size = Annotated[int, BeforeValidator(_as_mib)]
Seconds = Annotated[float, Field(gt=0, le=86400)]
Cpus = Annotated[float, Field(gt=0, le=32)]
Reference = Annotated[str, Field(min_length=1), AfterValidator(_as_reference)]
UserOrId = Annotated[str, BeforeValidator(_as_user)]


def tags(labelled: Mapping[str, object], plain: Iterable[object] = ()) -> list[str]:
    """`key:value` for each label that is set. A description that no tag could hold is left out."""
    labels = [f"{key}:{value}" for key, value in labelled.items() if value and type(value) is str]
    words = (word.strip() for word in (*labels, *plain) if isinstance(word, str))
    usable = (word for word in words if 0 < len(word) <= _TAG_CHARS and "\0" not in word)
    return list(dict.fromkeys(word for word in usable if word[0] != "!"))[:_MOST_TAGS]
