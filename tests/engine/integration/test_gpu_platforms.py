"""The selector against vLLM's own selection code, on each pretended GPU."""

import pytest

from tests.helpers.rehearsal.on_gpu_platforms import survey
from tests.helpers.rehearsal.stage import on_stage
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.selection.attention import AttentionRequest, select_attention
from vllm_kimi_plugin.selection.request import AITER

BACKEND_CLASSES = {
    "FLASH_ATTN_MLA": "FlashAttnMLABackend", "FLASHMLA": "FlashMLABackend", "TRITON_MLA": "TritonMLABackend",
    "ROCM_AITER_MLA": "AiterMLABackend", "FLASH_ATTN_MLA_SPARSE": "FlashAttnMLASparseBackend",
    "FLASHMLA_SPARSE": "FlashMLASparseBackend",
    "FLASHINFER_MLA_SPARSE_SM90": "FlashInferMLASparseSM90Backend",
    "ROCM_AITER_MLA_SPARSE": "ROCMAiterMLASparseBackend",
}  # fmt: skip


def selection_faults(selections):
    """Where what we log is not what vLLM built, or `auto` ends in emulation or refusal."""
    for (dialect, workload, backend, aiter), (choice, built) in selections.items():
        logged, kernel = choice.get("kernel"), built.partition(":")[0]
        if dialect.startswith("int4") and (logged, backend) == ("humming-fp8", "auto"):
            logged = "humming"  # Its activations are checked below.
        if logged != kernel or (backend != "stock" and kernel in ("emulation", "refuses")):
            yield f"{dialect} {workload} {backend} aiter={aiter}: logged {logged}, built {built[:200]}"


def attention_faults(answers, arch, has_aiter):
    for (aiter, kind, heads, kv_dtype, block_size), theirs in answers.items():
        if kind != "mla" and arch.is_amd and aiter == "0":
            continue  # vLLM would choose AITER's backend, and fail in it.
        request = AttentionRequest(
            arch,
            kind,
            heads,
            True,
            kv_dtype,
            aiter_installed=has_aiter,
            switches={AITER: aiter == "1"},
            block_size=block_size,
        )
        try:
            ours = BACKEND_CLASSES[select_attention(request).backend]
        except PluginError:
            ours = None
        if ours != theirs:
            yield f"{request}: ours {ours}, vLLM's {theirs}"


@pytest.mark.parametrize("name", ["h200", "mi300x", "mi355x"])
def test_vllm_agrees(name):
    arch = NAMED_GPUS[name].arch
    found = on_stage(name, survey, ["0", "1"] if arch.is_amd else ["0"])
    faults = [*selection_faults(found["selections"]), *attention_faults(found["attention"], arch, arch.is_amd)]
    assert not faults, "\n".join(faults)

    for feature, ((choice, built), (_, built_by_stock)) in found["features"].items():
        assert (choice["backend"], built) == ("stock", built_by_stock)
        assert feature in choice["why"]

    requests = found["requests"]
    assert requests["humming inputs"] == (None if arch.is_amd else {"dtype": "float8e4m3"}, None)
    assert requests["flydsl"].startswith("flydsl" if arch.is_amd else "refuses")
    assert (requests["fp8 on triton"], requests["old value"]) == (["triton", "triton"], "emulation")
    assert requests["strict"][0]["backend"] == ("w4a16" if arch.is_amd else "stock")
    assert requests["repeatable"]

    classes, last_and_draft = found["configs"]
    assert all(bases[0].startswith("vllm_kimi_plugin.") for bases in classes.values())
    assert "vllm.models.deepseek_v41.quant_config.DeepseekV4FP8Config" in classes["v4"]
    assert last_and_draft == ["nvfp4", "mxfp4"]

    fp8 = "torch.float8_e4m3fnuz" if arch.fnuz else "torch.float8_e4m3fn"
    assert found["tensors"] == {
        "weight": ((256, 256), fp8, 1),
        "weight_scale_inv": ((2, 2), "torch.float32", 1),
        "w13_weight": ((2, 256, 256), fp8, 1),
        "w13_weight_scale_inv": ((2, 2, 2), "torch.float32", 1),
        "w2_weight": ((2, 256, 128), fp8, 1),
        "w2_weight_scale_inv": ((2, 2, 1), "torch.float32", 1),
    }
