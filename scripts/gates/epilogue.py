"""What a thread runs from its last MMA to its exit."""

from collections.abc import Iterable

from . import latency
from .flow import Flow, Loop
from .tools import Unmeasurable


class Epilogue:
    """This is the epilogue of a tile that does not overhang the output."""

    def __init__(self, flow: Flow, main: Loop) -> None:
        self._flow, code = flow, flow.code
        onward = flow.after([main.head])
        region = onward - flow.before(at for at in onward if code[at].is_mma)
        loops = [loop for loop in flow.loops if loop.body <= region]
        self._looped = {at for loop in loops for at in loop.body}

        # Only a tile that overhangs the last column stores values one by one, and it has loops of its own.
        stores = {at: code[at].lane_bytes for at in region if code[at].stores_global}
        widest = max(stores.values(), default=0)
        # A loop that writes NVFP4 has less to store.
        quantising = {at for loop in loops if any("E2M1" in code[i].opcode for i in loop.body) for at in loop.body}
        narrow = {at for at, width in stores.items() if width < widest} - quantising
        ragged = narrow.union(*(loop.body for loop in loops if loop.body & narrow))
        self._entries, self._region = flow.entries(region), region - ragged

        exits = [at for at in region if code[at].name == "EXIT"]
        self._longest = set(flow.longest_path(self._entries, exits, self._region))
        if not self._longest & stores.keys():
            raise Unmeasurable("no path from the main loop to the exit uses only the widest stores")
        self._loop_iterations = self._count_iterations()

    def instructions(self) -> float:
        """Counts along the longest path, so with the costliest activation and every optional stage."""
        return sum(self._iterations(at) for at in self._longest if self._flow.code[at].name != "NOP")

    def serial_loads(self) -> float:
        return latency.serial_loads(self._flow, self._entries, self._region, self._iterations)

    def _iterations(self, at: int) -> float:
        return self._loop_iterations if at in self._looped else 1

    def _count_iterations(self) -> float:
        """An epilogue's loops repeat until they have read back all that was staged in shared memory."""
        code, looped, straight = self._flow.code, self._longest & self._looped, self._longest - self._looped
        if not looped:
            return 1

        def moved(part: Iterable[int], *names: str) -> int:
            return sum(code[at].lane_bytes for at in part if code[at].name in names)

        unread = moved(straight, "STS", "STSM") - moved(straight, "LDS", "LDSM")
        each_iteration = moved(looped, "LDS", "LDSM")
        if not 0 < each_iteration <= unread:
            raise Unmeasurable("the epilogue has a loop whose number of iterations is unknown")
        return unread / each_iteration
