"""What an AMD loop leaves in flight. Its loads finish in order, so `vmcnt` can be replayed from the listing."""

import re
from collections import deque
from typing import NamedTuple

_LANES = 64
_WIDTHS = {"ubyte": 1, "sbyte": 1, "ushort": 2, "sshort": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
_LOAD = re.compile(r"(?:buffer|global)_load_(?:lds_)?(\w+)")
_TURNS_TO_SETTLE = 3


class PendingLoad(NamedTuple):
    """A vector load that has been issued, and not yet waited for."""

    size: int
    """Bytes for the whole wave."""
    is_streamed: bool
    issued_at: int
    """In matrix instructions."""


class LoadQueue(NamedTuple):
    drains: int
    """Waits for every load, in one turn."""
    streamed_bytes: int
    """Loaded non-temporally, in one turn."""
    streamed_in_flight: int
    """The fewest such bytes that any wait leaves on their way."""
    lead: int
    """The fewest matrix instructions between a load and the wait for it."""


def replay(loop: list[str]) -> LoadQueue:
    """Follow a loop's loads and waits, and return what they leave in flight."""
    queue, clock, in_flight, leads = deque[PendingLoad](), 0, [], []
    for turn in range(_TURNS_TO_SETTLE + 1):
        streamed = 0
        for line in loop:
            clock += line.startswith("v_mfma")
            if load := _LOAD.match(line):
                queue.append(PendingLoad(_LANES * _WIDTHS[load[1]], "nt" in line.split(), clock))
                streamed += queue[-1].size * queue[-1].is_streamed
            elif wait := re.search(r"vmcnt\((\d+)\)", line):
                finished = [queue.popleft() for _ in range(len(queue) - int(wait[1]))]
                if turn == _TURNS_TO_SETTLE:
                    leads += [clock - one.issued_at for one in finished]
                    in_flight.append(sum(one.size for one in queue if one.is_streamed))
    drains = sum("vmcnt(0)" in line for line in loop)
    return LoadQueue(drains, streamed, min(in_flight, default=0), min(leads, default=0))
