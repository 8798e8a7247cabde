"""Makes a policy or a model from its spec: `name[:argument]` or `module:Class[:argument]`."""

from typing import Any, cast

from envfarm import plugins
from envfarm.config import ModelConfig, Sampling
from envfarm.errors import InputError
from envfarm.inputs import suggest
from envfarm.policy.chat import Provider
from envfarm.policy.protocol import Policy
from envfarm.policy.servable import ServablePolicy


def load_policy(spec: str, sampling: Sampling) -> Policy:
    name, argument = _split("policies", "policy", spec)
    kind = plugins.load("policies", "policy", name)
    policy: Policy = _construct(f"policy {name}", kind, argument, sampling)
    return policy


def load_servable(spec: str, sampling: Sampling) -> ServablePolicy:
    name, _ = _split("policies", "policy", spec)
    if not hasattr(plugins.load("policies", "policy", name), "follower"):
        choices = "hf:NAME_OR_DIR, vllm:URL or sglang:URL"
        raise InputError(f"policy {name} has no model of its own to serve; use {choices}")
    return cast(ServablePolicy, load_policy(spec, sampling))


def split_policy(spec: str) -> tuple[str, str]:
    """Its name and its argument."""
    return _split("policies", "policy", spec)


def refuse_untrainable(spec: str) -> None:
    """Asks the policy's class, as making the policy may need what the user would set in vain."""
    name, _ = _split("policies", "policy", spec)
    if reason := getattr(plugins.load("policies", "policy", name), "why_untrainable", None):
        raise InputError(f"policy {spec} cannot be trained: {reason}")


def load_model(key: str, config: ModelConfig) -> Provider:
    """`key` is the model's table in the config, which every message names."""
    try:
        name, argument = _split("models", "kind of model", config.spec)
        kind = plugins.load("models", "kind of model", name)
    except InputError as error:
        raise InputError(f"{key}.spec: {error}") from None
    provider: Provider = _construct(key, kind, argument, config)
    return provider


def _construct(place: str, kind: Any, argument: str, settings: object) -> Any:
    try:
        return kind(argument, settings)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    except Exception as error:
        raise InputError(f"{place}: {plugins.describe_crash(error)}") from None


def _split(group: str, noun: str, spec: str) -> tuple[str, str]:
    name, _, rest = spec.partition(":")
    known = plugins.registered(group)
    if name in known:
        return name, rest
    attribute, _, argument = rest.partition(":")
    if attribute.isidentifier() and plugins.is_importable(name):
        return f"{name}:{attribute}", argument
    raise InputError(f"unknown {noun} '{name}'{suggest(name, known)}")
