"""Makes a policy from its spec: `name[:argument]` or `module:Class[:argument]`."""

from envfarm import plugins
from envfarm.config import Sampling
from envfarm.errors import InputError
from envfarm.inputs import suggest
from envfarm.policy.protocol import Policy


def load_policy(spec: str, sampling: Sampling) -> Policy:
    name, argument = _split(spec)
    kind = plugins.load("policies", "policy", name)
    try:
        policy: Policy = kind(argument, sampling)
    except InputError as error:
        raise InputError(f"policy {name}: {error}") from None
    except Exception as error:
        raise InputError(f"policy {name}: {plugins.describe_crash(error)}") from None
    return policy


def _split(spec: str) -> tuple[str, str]:
    name, _, rest = spec.partition(":")
    known = plugins.registered("policies")
    if name in known:
        return name, rest
    attribute, _, argument = rest.partition(":")
    if attribute.isidentifier() and plugins.is_importable(name):
        return f"{name}:{attribute}", argument
    raise InputError(f"unknown policy '{name}'{suggest(name, known)}")
