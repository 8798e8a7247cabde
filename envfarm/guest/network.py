from envfarm.guest.caller import Deferred, Immediate
from envfarm.guest.loop import Loop
from envfarm.guest.streams import Streams


class Network:
    def __init__(self, loop: Loop, streams: Streams) -> None:
        self.immediate: dict[str, Immediate] = {}
        self.deferred: dict[str, Deferred] = {}

    def forget_callers(self) -> None:
        pass
