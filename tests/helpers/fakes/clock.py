"""A clock for a GPU that is not there. Its times are made up, and only order the tests' contenders."""

import math

from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.launch.steps import record_launches


class FakeClock:
    device, name, gpu, rotation_bytes = "cpu", "fake", NAMED_GPUS["h100"], 1

    def microseconds(self, calls):
        """Fewer programs and five stages are faster. What launches no kernel of ours takes 1000."""
        with record_launches() as launches:
            calls[0]()
        return sum(math.prod(one.grid) + 9 * abs(one.kwargs.get("num_stages", 5) - 5) for one in launches) or 1000

    def scratch_bytes(self, call):
        return 0

    def share_held_by_others(self):
        return 0.0

    def bytes_per_microsecond(self):
        return 1e6

    def fp8_operations_per_microsecond(self):
        return 1e9
