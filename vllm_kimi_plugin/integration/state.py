"""All that the plugin remembers about the engine of this process."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_kimi_plugin.integration.loading.ledger import Ledger
    from vllm_kimi_plugin.integration.loading.updates import Updates
    from vllm_kimi_plugin.integration.ranks import Stages
    from vllm_kimi_plugin.integration.takeover import Takeovers


@dataclass
class EngineState:
    """The state of one engine's worker. A draft model shares it with its target."""

    stepped_aside: bool = False
    """vLLM differs from what the plugin relies on. That stays true for the process's later engines."""
    engine_id: str | None = None
    log_lines: set[str] = field(default_factory=set)
    choices: set[tuple[str, ...]] = field(default_factory=set)
    """Everything that a compiled graph depends on. It keys vLLM's compile cache."""
    gauges: dict[str, dict[tuple[str, ...], float]] = field(default_factory=dict)
    """The values by gauge, and then by their labels."""
    has_model: bool = False
    stages: "Stages | None" = None
    """It is set while pipeline stages build the model together."""
    takeovers: "Takeovers | None" = None
    """These belong to the model that was built last."""
    ledger: "Ledger | None" = None
    checked_kernels: dict[int, object] = field(default_factory=dict)
    """The linear kernels, by identity, that some layer has already run against its weights."""
    converted: dict[Any, list[Callable[[], None]]] = field(default_factory=dict)
    """The layers that the plugin converts or steers, each with what prepares its checks for a weight update."""
    updates: "list[Updates]" = field(default_factory=list)
    update_refusal: str | None = None
    """Why the weights cannot be updated, if a kernel that the plugin steered to rules that out."""
    until_release: ExitStack = field(default_factory=ExitStack, compare=False)

    def release(self, engine_id: str | None = None) -> None:
        """Forget the engine, and with it every reference to its layers."""
        self.until_release.close()
        vars(self).update(vars(EngineState(self.stepped_aside, engine_id)))


state = EngineState()
