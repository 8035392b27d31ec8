"""What a rehearsal found."""

from dataclasses import dataclass, field
from typing import Any

CANNOT_SHOW = (
    "any output, accuracy or speed: no kernel is compiled or run, nor is the plugin's self-check",
    "faults in reading and converting the weights, in the tokenizer or image processor, or in the checkpoint's code",
    "the memory that batches and CUDA graphs take: the KV capacity rests on an allowance of 4 GiB for them",
    "faults in vendor libraries, their tuning tables, KV connectors or the network: all are taken to work",
)

STARTS, DOES_NOT_START, COULD_NOT_REHEARSE = "starts", "does not start", "could not rehearse"


@dataclass
class Report:
    """Says whether a command would start on a GPU and with which kernels, or else why it would not."""

    gpu: str
    starts: bool = False
    error: str | None = None
    fix: str | None = None
    traceback: str | None = None
    layers: list[dict[str, Any]] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    """The variables that the plugin set."""
    log: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """The plugin's lines, and those of them that are warnings."""
    weight_bytes_per_gpu: int | None = None
    kv_cache_bytes_per_gpu: int | None = None
    """This and the last are those of the fullest GPU."""
    kv_cache_tokens: int | None = None
    """Of one engine. Data parallelism has several."""
    block_size: int | None = None
    max_model_len: int | None = None
    max_concurrency: float | None = None
    """How many requests of that length the cache holds."""
    max_sequences: int | None = None
    """How many it holds however short they are, for a model with recurrent state."""
    cannot_show: list[str] = field(default_factory=lambda: list(CANNOT_SHOW))
    outcome: str = COULD_NOT_REHEARSE
    """Only DOES_NOT_START says that the command would fail on the GPU."""
