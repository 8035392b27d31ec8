"""A model's parts as vLLM builds them, and how ranks share them."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Literal, NamedTuple

from vllm_kimi_plugin.formats.dialects.dialect import Scheme
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape


class Family(StrEnum):
    """Models that share an architecture. All but the last are equal to their models' names."""

    KIMI_K2 = "Kimi K2"
    KIMI_K3 = "Kimi K3"
    DEEPSEEK_V3 = "DeepSeek V3"
    DEEPSEEK_V32 = "DeepSeek V3.2"
    DEEPSEEK_V4 = "DeepSeek V4"
    GQA = "gqa"

    __repr__ = str.__repr__


class Parallelism(NamedTuple):
    tensor: int = 1
    pipeline: int = 1
    expert: bool = False
    """Ranks take whole experts in place of a slice of each."""
    data: int = 1

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline * self.data

    def __str__(self) -> str:
        pipeline = f" x PP {self.pipeline}" if self.pipeline > 1 else ""
        return f"TP {self.tensor}{' with EP' if self.expert else ''}{pipeline}"


@dataclass(frozen=True)
class Matrix:
    name: str
    """The module's own name in vLLM, such as "gate_up_proj"."""
    scheme: Scheme | None
    rows: tuple[int, ...]
    """Of each of the checkpoint's matrices that it fuses."""
    columns: int
    split: Literal["rows", "columns"] | None
    kv_heads: int = 0
    """If set, every part but the first is copied once there are more ranks than this."""

    def shape(self, parallelism: Parallelism) -> LinearShape:
        ranks = parallelism.tensor
        if self.split == "rows":
            first, *others = self.rows
            return LinearShape(first // ranks + sum(others) // min(ranks, self.kv_heads or ranks), self.columns)
        return LinearShape(sum(self.rows), self.columns // (ranks if self.split else 1))


@dataclass(frozen=True)
class Experts:
    scheme: Scheme | None
    whole: MoEShape
    stock_min_width: int = 0
    """The model pads a rank's slice to this for vLLM's kernels."""

    def shape(self, parallelism: Parallelism) -> MoEShape:
        ranks = parallelism.tensor * parallelism.data
        if parallelism.expert:
            return self.whole._replace(expert_parallel=ranks)
        return self.whole._replace(intermediate=self.whole.intermediate // ranks)


@dataclass(frozen=True)
class Plain:
    """Parameters that are never quantized."""

    count: int
    split: bool = False
    itemsize: int | None = None
    """None for the model's dtype."""


@dataclass(frozen=True)
class Cache:
    """What one layer keeps on each rank."""

    values: int = 0
    """For each token and KV head, in the cache's dtype."""
    heads: int = 1
    token_bytes: float = 0
    """For each token, whatever the dtype."""
    state_bytes: int = 0
    """For each sequence, on all ranks together."""


Part = Matrix | Experts | Plain | Cache
Block = tuple[Part, ...]


@dataclass(frozen=True)
class Model:
    name: str
    attention: Literal["mla", "sparse-mla", "deepseek-v4", "gqa"]
    heads: int
    divisors: tuple[tuple[str, int], ...]
    """Sizes that the tensor-parallel size must divide, and their names."""
    first: Block
    """The embedding and any vision tower."""
    layers: tuple[Block, ...]
    last: Block
    drafts: tuple[Block, ...] = ()
    """Loaded for speculative decoding only."""
    speculative_method: str | None = None
    speculative_tokens: int = 1
    parsers: tuple[str, ...] = ()
    """Options of `vllm serve`."""
    family: Family = Family.GQA

    @cached_property
    def weights(self) -> list[Matrix | Experts]:
        """Each distinct one once."""
        parts = (part for block in (*self.layers, *self.drafts) for part in block)
        return list(dict.fromkeys(part for part in parts if isinstance(part, Matrix | Experts)))

    @property
    def is_moe(self) -> bool:
        return any(isinstance(part, Experts) for part in self.weights)
