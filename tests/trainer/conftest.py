from collections.abc import AsyncIterator

import pytest

from envfarm.config import Sampling
from envfarm_trainer.policy import HfPolicy


@pytest.fixture(scope="session")
def moe_folder(tmp_path_factory) -> str:
    from trainer.tiny import save_model

    return save_model(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.fixture
async def open_policy(moe_folder) -> AsyncIterator:
    policies = []

    async def open_(model: str = moe_folder, **sampling) -> HfPolicy:
        policy = HfPolicy(model, Sampling(**{"turn_tokens": 5, "threads": 1} | sampling))
        policies.append(policy)
        await policy.open()
        return policy

    yield open_
    for policy in policies:
        await policy.close()
