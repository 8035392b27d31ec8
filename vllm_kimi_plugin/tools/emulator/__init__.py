"""Our emulator: runs the gfx942 and gfx950 assembly that Triton emits, on the CPU. Needs no vLLM.

`driver` hands Triton's launches to `device`. `assembly` parses a kernel's text, and `program` turns it into steps with
the meanings in `instructions`, whose number formats are in `floats`. `scheduler` runs the steps on the registers in
`waves`. They reach memory through `global_memory` and `lds`, in the units of `items`. `errors` has the two refusals.
"""

from vllm_kimi_plugin.tools.emulator.device import Emulator
from vllm_kimi_plugin.tools.emulator.driver import emulate, install
from vllm_kimi_plugin.tools.emulator.errors import Fault, Unsupported

__all__ = ["Emulator", "Fault", "Unsupported", "emulate", "install"]
