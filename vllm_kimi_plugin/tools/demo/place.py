"""Where a demo's server computes: on this machine's GPU, or in the dry run."""

from dataclasses import dataclass

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import NAMED_GPUS, detect_gpu
from vllm_kimi_plugin.selection.gauges import Gauges
from vllm_kimi_plugin.tools.gauges import choices_in

RUNNERS = {"emulator": "with its machine code on our emulator", "interpreter": "in Triton's interpreter"}
"""What can run the kernels without a GPU."""
REFERENCE = "reference"
_WORDS = {**RUNNERS, REFERENCE: "with the torch reference in place of the kernels"}


@dataclass(frozen=True)
class Place:
    words: str
    """As in "It ran ..."."""
    dry_run: str | None = None
    kernels: str | None = None

    @property
    def serve_options(self) -> list[str]:
        return ["--dtype=float32" if self.dry_run else "--gpu-memory-utilization=0.1"]

    def environment(self, backend: str) -> dict[str, str]:
        """Raises if the settings do not go together. The user's other settings are cleared."""
        ours = {settings.BACKEND: backend, settings.DRY_RUN: self.dry_run, settings.DRY_RUN_KERNELS: self.kernels}
        environment = {name: ours.get(name) or "" for name in settings.VARIABLES}
        settings.read_settings(environment)
        return environment


def find_place(kernels: str | None, default_kernels: str | None = None) -> Place:
    """Naming `kernels` asks for a dry run. Without a default, a dry run takes the runner that is nearest to the GPU."""
    dry_run = settings.read_settings().dry_run
    if not (dry_run or kernels) and (gpu := detect_gpu()):
        return Place(f"on this {gpu.arch.name} GPU")
    dry_run = dry_run or "mi300x"
    if not kernels and (named := settings.read_variable(settings.DRY_RUN_KERNELS)) in RUNNERS:
        kernels = named
    kernels = kernels or default_kernels or ("emulator" if NAMED_GPUS[dry_run].arch.is_amd else "interpreter")
    return Place(f"in the dry run (as {dry_run}, on the CPU, {_WORDS[kernels]})", dry_run, kernels)


def plugin_choices(gauges: Gauges) -> list[dict[str, str]]:
    if not (choices := choices_in(gauges)):
        raise PluginError("vLLM served without the plugin. Does VLLM_PLUGINS leave out vllm_kimi?")
    return choices
