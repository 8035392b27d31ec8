"""Changes to an engine's environment and config, which are worked out first and then made all together."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_kimi_plugin.errors import logger
from vllm_kimi_plugin.integration.patches import compat
from vllm_kimi_plugin.tuning.aiter_tables.table import TableKind


def _put_back(values: Any, name: str, earlier: dict[str, Any]) -> None:
    values.pop(name, None)
    values.update(earlier)


@dataclass
class Changes:
    """What the preflight has settled so far. Until `apply`, nothing outside this object has changed."""

    variables: dict[str, str] = field(default_factory=dict)
    """AITER's switches. Workers inherit them, and they key the compile cache."""
    tables: dict[TableKind, Path] = field(default_factory=dict)
    attributes: list[tuple[Any, str, Any]] = field(default_factory=list)
    log_lines: list[str] = field(default_factory=list)

    @property
    def environment(self) -> dict[str, str]:
        """Return the variables that these changes would set, those that name AITER's tables among them."""
        return self.variables | {kind.variable: str(path) for kind, path in self.tables.items()}

    def assign(self, owner: Any, name: str, value: Any) -> None:
        """Plan to set an attribute of one of vLLM's configs."""
        self.attributes.append((owner, name, value))

    def value_of(self, owner: Any, name: str, default: Any) -> Any:
        """Return an attribute as it will be."""
        planned = (value for one, attribute, value in self.attributes if one is owner and attribute == name)
        return next(planned, getattr(owner, name, default))

    def apply(self) -> None:
        """Make every change. If one fails, take the others back."""
        with ExitStack() as undo:
            if self.variables:
                undo.callback(compat.refresh_aiter_flags)
            writes: list[tuple[Any, str, Any]] = [(os.environ, *item) for item in self.environment.items()]
            writes += ((vars(owner), name, value) for owner, name, value in self.attributes)
            for values, name, value in writes:
                undo.callback(_put_back, values, name, {name: values[name]} if name in values else {})
                values[name] = value
            if self.variables:
                compat.refresh_aiter_flags()
            undo.pop_all()
        for line in self.log_lines:
            logger.info("vllm-kimi: %s", line)
        for name, value in self.variables.items():
            logger.info("vllm-kimi: set %s=%s for this model; set it yourself to override that", name, value)
