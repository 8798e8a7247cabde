"""A store's settings and keys, as environment variables that child processes inherit too."""

import json
import os
import re
from collections.abc import Iterable

import fsspec.config

# These point into a machine's own files, so they never travel.
_NAMES_OF_FILES = ("AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE")
# A node that has any variable of a group keeps its own, as halves of two logins do not work.
_S3 = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", *_NAMES_OF_FILES),
    ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    ("AWS_REGION", "AWS_DEFAULT_REGION"),
    ("AWS_EC2_METADATA_DISABLED",),
)
_AZURE_NAMES = ("ACCOUNT_KEY", "CONNECTION_STRING", "SAS_TOKEN", "CLIENT_ID", "CLIENT_SECRET")
_AZURE = (
    ("AZURE_STORAGE_ACCOUNT_NAME",),
    tuple(f"AZURE_STORAGE_{name}" for name in (*_AZURE_NAMES, "TENANT_ID")),
)
_GROUPS: dict[str, tuple[tuple[str, ...], ...]] = {
    **dict.fromkeys(("s3", "s3a"), _S3),
    **dict.fromkeys(("az", "abfs", "abfss"), _AZURE),
}

Credentials = list[dict[str, str | None]]


def gather(urls: Iterable[str | None]) -> Credentials:
    """Only what the protocols of these stores read."""
    groups: Credentials = []
    portable = {name: value for name, value in os.environ.items() if name not in _NAMES_OF_FILES}
    for protocol in {protocol for url in urls for protocol in re.findall(r"(\w+)://", url or "")}:
        for names in _GROUPS.get(protocol, ()):
            groups.append({name: portable.get(name) for name in names})
        if settings := fsspec.config.conf.get(protocol):
            groups.append({f"FSSPEC_{protocol.upper()}": json.dumps(settings, default=str)})
    return groups


def adopt(credentials: Credentials) -> None:
    configured = {f"FSSPEC_{protocol.upper()}" for protocol in fsspec.config.conf}
    for group in credentials:
        if not any(os.environ.get(name) or name in configured for name in group):
            given = {name: value for name, value in group.items() if value}
            os.environ.update(given)
            fsspec.config.set_conf_env(fsspec.config.conf, given)
