"""The files in which a Harbor verifier leaves its verdict."""

from contextlib import suppress

from pydantic import TypeAdapter

from envfarm import Check, Score
from envfarm.farm.trees import put_tree
from envfarm.farm.vm import VM
from envfarm.files import File
from envfarm_graders.command import read_reward

FOLDER = "/logs/verifier"
OUTPUT = f"{FOLDER}/test-stdout.txt"

_JSON, _TEXT = f"{FOLDER}/reward.json", f"{FOLDER}/reward.txt"
_MAX_BYTES = 1 << 20
_MAX_CHECKS = 1000
_NAME_CHARS = 300
_METRICS = TypeAdapter(dict[str, float | bool])


async def clear_rewards(vm: VM) -> None:
    """The policy may have planted them, or put a link in their way."""
    tree: dict[str, File | None] = dict.fromkeys(path[1:] for path in (_JSON, _TEXT, OUTPUT))
    await put_tree(vm, "/", tree | {FOLDER[1:]: File(kind="directory", mode=0o777)})


async def read_rewards(vm: VM, key: str | None) -> Score:
    """Raises `ValueError` unless the verifier left a reward from 0 to 1."""
    for path in (_JSON, _TEXT):
        try:
            with suppress(FileNotFoundError):
                data = await vm.as_root().read(path, max_bytes=_MAX_BYTES)
                return score_metrics(data, key) if path == _JSON else Score(value=read_reward(data))
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ValueError(f"left no usable reward: {path}: {cause}") from None
    raise ValueError(f"wrote no reward to {_TEXT} or {_JSON}")


def score_metrics(data: bytes, key: str | None) -> Score:
    """The reward is the metric named `key`, or else `reward`, or else the only one."""
    try:
        metrics = _METRICS.validate_json(data.decode("utf-8-sig"), strict=True)
    except ValueError:
        shown = data[:80].decode(errors="replace")
        raise ValueError(f"should hold a JSON object of numbers (got {shown!r})") from None
    name = key or (next(iter(metrics)) if len(metrics) == 1 else "reward")
    if name not in metrics:
        names = ascii(sorted(metrics))[:_NAME_CHARS]
        raise ValueError(f"has no {name!r}; choose one of {names} as the grader's reward_key")
    if not 0 <= metrics[name] <= 1:
        raise ValueError(f"{name[:80]!r} should be from 0 to 1 (got {metrics[name]})")
    shares = [(other, v) for other, v in metrics.items() if other != name and 0 <= v <= 1]
    checks = [Check(name=other[:_NAME_CHARS], value=v) for other, v in shares[:_MAX_CHECKS]]
    return Score(value=metrics[name], checks=checks)
