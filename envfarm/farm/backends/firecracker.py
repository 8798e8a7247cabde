from envfarm.errors import FarmError
from envfarm.farm.backends.protocol import Capability


class FirecrackerBackend:
    capabilities = Capability.ISOLATION | Capability.MEMORY_SNAPSHOTS

    async def prepare(self, runtime: object) -> None:
        raise FarmError("firecracker is not installed")
