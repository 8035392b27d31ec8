import pytest

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import GFX942, GFX950, SM90
from vllm_kimi_plugin.selection.attention import AITER_MLA, AttentionRequest, select_attention
from vllm_kimi_plugin.selection.request import AITER


def choose(arch=GFX942, kind="mla", heads=8, **options):
    return select_attention(AttentionRequest(arch, kind, heads, **{"aiter_installed": arch.is_amd, **options}))


@pytest.mark.parametrize(
    ("options", "backend", "block_size", "switches"),
    [
        ({}, "ROCM_AITER_MLA", 64, {AITER: True}),
        ({"block_size": 1}, "ROCM_AITER_MLA", 1, {AITER: True}),
        ({"aiter_installed": False}, "TRITON_MLA", 64, {}),
        ({"switches": {AITER: False}}, "TRITON_MLA", 64, {}),
        ({"switches": {AITER_MLA: False}}, "TRITON_MLA", 64, {AITER: True}),
        ({"may_switch": False}, "TRITON_MLA", 64, {}),
        ({"backend": "TRITON_MLA"}, "TRITON_MLA", 64, {AITER: True}),
        ({"speculative_method": "mtp", "context_parallel": True}, "ROCM_AITER_MLA", 64, {AITER: True}),
        (
            {"speculative_method": "mtp", "context_parallel": True, "verifies_with_context": False},
            "TRITON_MLA",
            64,
            {AITER: True, AITER_MLA: False},
        ),
        ({"kind": "gqa"}, None, None, {}),
        ({"kind": "deepseek-v4"}, "ROCM_FLASHMLA_SPARSE_DSV4", 256, {AITER: True}),
        ({"arch": SM90, "kind": "sparse-mla", "kv_dtype": "fp8_e4m3"}, "FLASHINFER_MLA_SPARSE_SM90", 64, {}),
        ({"arch": SM90, "kv_dtype": "fp8", "repeatable": True}, "TRITON_MLA", 64, {}),
        ({"arch": SM90, "kind": "sparse-mla", "context_parallel": True}, "FLASHMLA_SPARSE", 64, {}),
        ({"kind": "other-mla"}, None, None, {AITER: True}),
        ({"arch": SM90}, "FLASH_ATTN_MLA", 64, {}),
        ({"arch": SM90, "kv_dtype": "fp8"}, "FLASHMLA", 64, {}),
        ({"arch": SM90, "kv_dtype": "fp8", "block_size": 32}, "TRITON_MLA", 32, {}),
    ],
)
def test_choice(options, backend, block_size, switches):
    choice = choose(**options)
    assert (choice.backend, choice.block_size, choice.switches) == (backend, block_size, switches)


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"backend": "TRITON_MLA", "block_size": 1}, "multiple of 16"),
        ({"aiter_installed": False, "block_size": 1}, "multiple of 16"),
        ({"kind": "deepseek-v4", "switches": {AITER: False}}, f"set {AITER}=1"),
        ({"kind": "deepseek-v4", "block_size": 64}, "multiple of 256"),
        ({"kind": "deepseek-v4", "arch": GFX950, "aiter_installed": False}, "AITER, which is not installed"),
        ({"kind": "sparse-mla", "aiter_installed": False}, "AITER, which is not installed"),
    ],
)
def test_a_setting_that_cannot_work_names_the_fix(options, fix):
    with pytest.raises(PluginError, match=fix):
        choose(**options)
