"""Write the indexer caches of DeepSeek-V4 and V4.1 in the FP8 flavour that their readers use."""

from types import ModuleType

from vllm_kimi_plugin.overlays.overlay import Overlay, rewritten, source_of

_V4 = "vllm.models.deepseek_v4.common.ops.fused_compress_quant_cache"
_KERNELS = {
    _V4: "_fused_kv_compress_norm_rope_insert_indexer_attn",
    "vllm.models.deepseek_v41.common.ops.indexer_k_store": "_indexer_k_norm_rope_quant_store_kernel",
}


def _probe(module: ModuleType) -> bool:
    source = source_of(getattr(module, _KERNELS[module.__name__]))
    return "float8e4b8" not in source and "fnuz" not in source.lower()


def _fix(module: ModuleType) -> None:
    # The layout stays as it is: the readers already handle their shuffle.
    fnuz = {"tl.float8e4nv": "tl.float8e4b8", "1.0 / FP8_MAX": "1.0 / 224.0", "-FP8_MAX, FP8_MAX": "-224.0, 224.0"}
    kernel = rewritten(module, _KERNELS[module.__name__], fnuz)
    # V4.1's launcher looks its kernel up at each call.
    if module.__name__ == _V4:
        module.FusedKVCompressNormRopeInsertIndexerTritonKernel.kernel = staticmethod(kernel)


OVERLAY = Overlay(
    name="v4-indexer-fnuz",
    targets=tuple(_KERNELS),
    fault="the indexer's keys are written as OCP FP8 and read as FNUZ, so they halve and -0 reads as NaN",
    upstream="https://github.com/vllm-project/vllm/issues/52109",
    delete_when="the oldest supported vLLM writes float8e4b8 on gfx942",
    probe=_probe,
    fix=_fix,
    fnuz_only=True,
)
