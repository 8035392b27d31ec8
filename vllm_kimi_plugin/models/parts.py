"""A model's parts as vLLM builds them, and how ranks share them."""

from dataclasses import dataclass, replace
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
    DEEPSEEK_V41 = "DeepSeek V4.1"
    GQA = "gqa"

    __repr__ = str.__repr__


def family_of(shape: MoEShape) -> Family:
    """Return the family that experts stand for when they have no model around them: the one with their activation."""
    limit, beta, _ = shape.activation
    return Family.KIMI_K3 if beta else Family.DEEPSEEK_V4 if limit else Family.KIMI_K2


class Parallelism(NamedTuple):
    tensor: int = 1
    pipeline: int = 1
    expert: bool = False
    """Ranks take whole experts in place of a slice of each."""
    data: int = 1
    context: int = 1
    """This many of the tensor-parallel ranks share out each request's cache."""

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline * self.data

    def __str__(self) -> str:
        data = f"DP {self.data} x " if self.data > 1 else ""
        extras = " and ".join(["EP"] * self.expert + [f"DCP {self.context}"] * (self.context > 1))
        pipeline = f" x PP {self.pipeline}" if self.pipeline > 1 else ""
        return f"{data}TP {self.tensor}{f' with {extras}' if extras else ''}{pipeline}"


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
    parent: str = ""
    """The own name of the module that holds it, such as "self_attn"."""
    splits_tokens: bool = False
    """With data and expert parallelism together, each rank takes all of it and a share of the tokens."""

    def shape(self, parallelism: Parallelism) -> LinearShape:
        ranks = 1 if self.splits_tokens and parallelism.expert and parallelism.data > 1 else parallelism.tensor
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
    draft_state_bytes: int = 0
    """What each draft token adds to that."""
    window: int = 0
    """If set, only this many of the last tokens are needed."""
    block_size: int = 0
    """If it has blocks of a size of its own."""
    alignment: int = 1
    """Of the bytes of a block."""
    ends_only: bool = False
    """Of each batch it gets only the last window, as a DSpark draft does."""
    fp4_token_bytes: float = 0
    """In place of `token_bytes`, where AITER keeps it in MXFP4."""

    def bytes_per_token(self, ranks: int, value_bytes: float) -> float:
        return self.token_bytes + self.values * value_bytes * -(-self.heads // ranks)


Part = Matrix | Experts | Plain | Cache
Block = tuple[Part, ...]


class Draft(NamedTuple):
    """A draft model that is published apart from its target."""

    repository: str
    method: str
    tokens: int
    layers: tuple[Block, ...]
    options: tuple[tuple[str, str], ...] = ()
    """Further keys of `--speculative-config`."""


@dataclass(frozen=True)
class Model:
    name: str
    attention: Literal["mla", "sparse-mla", "deepseek-v4", "other-mla", "gqa"]
    heads: int
    divisors: tuple[tuple[str, int], ...]
    """Sizes that the tensor-parallel size must divide, and their names."""
    first: Block
    """The embedding, and then any vision tower."""
    layers: tuple[Block, ...]
    last: Block
    drafts: tuple[Block, ...] = ()
    """Loaded for speculative decoding only."""
    speculative_method: str | None = None
    speculative_tokens: int = 1
    parsers: tuple[str, ...] = ()
    """Options of `vllm serve`."""
    family: Family = Family.GQA
    speculative_options: tuple[tuple[str, str], ...] = ()
    """Further keys of `--speculative-config`."""
    table_bytes: int = 0
    """Of the rotary embeddings, which every GPU computes and keeps."""
    has_vision: bool = False

    def __post_init__(self) -> None:
        # Equal layers become one object, so that whoever sizes them can tell them apart without hashing.
        distinct: dict[Block, Block] = {}
        object.__setattr__(self, "layers", tuple(distinct.setdefault(layer, layer) for layer in self.layers))

    def with_draft(self, draft: Draft) -> "Model":
        return replace(
            self,
            drafts=draft.layers,
            speculative_method=draft.method,
            speculative_tokens=draft.tokens,
            speculative_options=(("model", draft.repository), *draft.options),
        )

    @property
    def has_known_cache(self) -> bool:
        """Return whether the model's parts say how vLLM lays out its KV cache."""
        return self.attention != "other-mla"

    @cached_property
    def weights(self) -> list[Matrix | Experts]:
        """Return each distinct matrix and layer of experts once."""
        parts = (part for block in (*self.layers, *self.drafts) for part in block)
        return list(dict.fromkeys(part for part in parts if isinstance(part, Matrix | Experts)))

    @property
    def is_moe(self) -> bool:
        return any(isinstance(part, Experts) for part in self.weights)
