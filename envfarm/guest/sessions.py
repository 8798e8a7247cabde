from envfarm.guest.caller import Deferred, Immediate
from envfarm.guest.processes import Processes
from envfarm.guest.streams import Streams


class Sessions:
    def __init__(self, processes: Processes, streams: Streams) -> None:
        self.immediate: dict[str, Immediate] = {}
        self.deferred: dict[str, Deferred] = {}

    def forget_callers(self) -> None:
        pass
