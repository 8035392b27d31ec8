"""What a running CTA has besides its registers.

Asynchronous work is as late as the manual allows: it ends at the wait that covers it, and not before.
"""

from tests.helpers.ptx_interpreter.errors import Fault
from tests.helpers.ptx_interpreter.memory import SharedMemory


class Groups:
    """What commit_group and wait_group count. Each operation is the function that finishes it."""

    def __init__(self):
        self.open, self._closed = [], []

    def commit(self):
        self._closed.append(self.open)
        self.open = []

    def wait(self, pending):
        while len(self._closed) > pending:
            for finish in self._closed.pop(0):
                finish()


class Cta:
    def __init__(self, launch, shared_bytes):
        self.launch, self.shared = launch, SharedMemory(shared_bytes)
        self.copies, self.products = Groups(), Groups()
        self.accumulators = []
        """For each unfinished wgmma, the names of its result's registers."""
        self.is_early = launch.settled is not None
        """The kernel before this one may still be running."""

    def locate(self, addresses, width, writes=False):
        """Return a buffer's bytes as rows of `width`, and the rows that the addresses name."""
        buffer, data, rows = self.launch.memory.locate(addresses, width, writes)
        if self.is_early and (writes or buffer not in self.launch.settled):
            raise Fault(f"{'writes' if writes else 'reads'} {buffer.name} while the kernel before it may still run")
        return data, rows
