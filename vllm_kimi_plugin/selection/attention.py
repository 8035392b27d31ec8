"""Choose the MLA backend and block size, and whether AITER goes on.

The order is vLLM's own, so AITER's switches are all that we set. Naming the backend in vLLM's
config would force it on a draft model too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import GFX942, Architecture
from vllm_kimi_plugin.selection.request import AITER as AITER

AITER_MLA = f"{AITER}_MLA"
_DEFAULT_BLOCK = 64
_16_BIT = ("auto", "bfloat16", "float16")
_FP8 = ("fp8", "fp8_e4m3")
_MAX_PADDED_HEADS = 128
_REPEATABLE_MLA = ("FLASH_ATTN_MLA", "TRITON_MLA")

# What the block size must be a multiple of, and the KV dtypes.
_BACKENDS = {
    "FLASH_ATTN_MLA": (16, _16_BIT),
    "FLASHMLA": (64, _16_BIT + _FP8),
    "TRITON_MLA": (16, _16_BIT + _FP8),
    "ROCM_AITER_MLA": (1, (*_16_BIT, *_FP8, "fp8_e5m2")),
    "FLASH_ATTN_MLA_SPARSE": (64, _16_BIT),
    "FLASHMLA_SPARSE": (64, (*_16_BIT, "fp8", "fp8_ds_mla")),
    "FLASHINFER_MLA_SPARSE_SM90": (64, ("auto", "bfloat16", *_FP8)),
    "ROCM_AITER_MLA_SPARSE": (1, (*_16_BIT, *_FP8, "fp8_ds_mla")),
    "FLASHMLA_SPARSE_DSV4": (256, ("auto", *_FP8, "fp8_ds_mla")),
    "ROCM_FLASHMLA_SPARSE_DSV4": (256, ("auto", *_FP8, "fp8_ds_mla")),
}
# By kind of attention: on Hopper, and on ROCm.
_ORDER = {
    "mla": (("FLASH_ATTN_MLA", "FLASHMLA", "TRITON_MLA"), ("ROCM_AITER_MLA", "TRITON_MLA")),
    "sparse-mla": (
        ("FLASH_ATTN_MLA_SPARSE", "FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE_SM90"),
        ("ROCM_AITER_MLA_SPARSE",),
    ),
    "deepseek-v4": (("FLASHMLA_SPARSE_DSV4",), ("ROCM_FLASHMLA_SPARSE_DSV4",)),
}
KV_DTYPES = tuple(dict.fromkeys(dtype for _, dtypes in _BACKENDS.values() for dtype in dtypes))


@dataclass(frozen=True)
class AttentionRequest:
    """Holds all that the choice of an attention backend depends on."""

    arch: Architecture
    kind: str
    heads: int
    """On each rank."""
    is_moe: bool = True
    kv_dtype: str = "auto"
    speculative_method: str | None = None
    speculative_tokens: int = 0
    context_parallel: bool = False
    aiter_installed: bool = False
    may_switch: bool = True
    """False where the user asked for stock, or for repeatable results."""
    switches: Mapping[str, bool] = field(default_factory=dict)
    """AITER's variables that the user has set."""
    backend: str | None = None
    block_size: int | None = None
    """This and the last are the user's."""
    repeatable: bool = False
    """VLLM_BATCH_INVARIANT"""
    verifies_with_context: bool = True
    """vLLM has a way for AITER to verify draft tokens with context parallelism. By default it has."""


@dataclass(frozen=True)
class AttentionChoice:
    backend: str | None
    """None where it is left to vLLM."""
    block_size: int | None
    reason: str
    rejected: Mapping[str, str] = field(default_factory=dict)
    switches: Mapping[str, bool] = field(default_factory=dict)
    """Variables to set."""


def _speculation_obstacle(request: AttentionRequest) -> str | None:
    if request.speculative_method and request.context_parallel and not request.verifies_with_context:
        return "with this context parallelism, vLLM has no way for it to verify draft tokens"
    has_two_tokens = request.speculative_method in ("dspark", "dflash") and request.speculative_tokens == 1
    if has_two_tokens and request.kv_dtype in _FP8:
        return "it has no FP8 kernel for a draft block of two tokens"
    return None


def _switches(request: AttentionRequest) -> dict[str, bool]:
    wanted = request.arch.is_amd and request.kind != "gqa" and request.is_moe
    if not (wanted and request.aiter_installed and request.may_switch) or AITER in request.switches:
        return {}
    is_ours_to_say = request.kind == "mla" and AITER_MLA not in request.switches and not request.backend
    if is_ours_to_say and _speculation_obstacle(request):
        return {AITER: True, AITER_MLA: False}
    return {AITER: True}


def _obstacle(backend: str, request: AttentionRequest, switches: Mapping[str, bool]) -> str | None:
    multiple, dtypes = _BACKENDS[backend]
    if backend.startswith("ROCM"):
        if not request.aiter_installed:
            return "it needs AITER, which is not installed (vLLM's ROCm image has it)"
        # A named dense backend needs no switch, and gfx950's sparse indexer has kernels of its own.
        needs_switch = not request.backend if request.kind == "mla" else request.arch == GFX942
        if needs_switch and not switches.get(AITER):
            return f"it needs AITER: set {AITER}=1"
    if backend == "ROCM_AITER_MLA":
        if not request.backend and not switches.get(AITER_MLA, True):
            return f"{AITER_MLA}=0" if AITER_MLA in request.switches else _speculation_obstacle(request)
        if request.heads > _MAX_PADDED_HEADS and request.heads % 16:
            return f"it does not take {request.heads} heads on a rank"
    if request.context_parallel and backend == "FLASH_ATTN_MLA_SPARSE":
        return "it does not support decode context parallelism"
    if request.repeatable and request.kind == "mla" and backend not in _REPEATABLE_MLA:
        return "it does not support VLLM_BATCH_INVARIANT=1"
    if request.kv_dtype not in dtypes:
        return f"it needs a --kv-cache-dtype of {', '.join(dtypes)}"
    if request.block_size and request.block_size % multiple:
        return f"it needs a --block-size that is a multiple of {multiple}, not {request.block_size} (or leave that out)"
    return None


def select_attention(request: AttentionRequest) -> AttentionChoice:
    """Raises if no backend can work with the user's settings."""
    switches = _switches(request)
    order = _ORDER[request.kind][request.arch.is_amd] if request.kind in _ORDER else ()
    if not order or request.kv_dtype not in KV_DTYPES or request.backend not in (None, *order):
        return AttentionChoice(request.backend, request.block_size, "left to vLLM", switches=switches)

    rejected: dict[str, str] = {}
    for backend in [request.backend] if request.backend else order:
        if reason := _obstacle(backend, request, {**switches, **request.switches}):
            rejected[backend] = reason
            continue
        first = f"the first that takes {request.heads} heads and this KV cache"
        reason = "--attention-backend" if request.backend else first
        block_size = request.block_size or max(_DEFAULT_BLOCK, _BACKENDS[backend][0])
        return AttentionChoice(backend, block_size, reason, rejected, switches)
    causes = "; ".join(f"{backend}: {reason}" for backend, reason in rejected.items())
    raise PluginError(f"no attention backend can run this model on {request.arch.name}. {causes}.")
