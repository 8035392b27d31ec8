"""vLLM's own code on a pretended gfx942, before and after each overlay. Runs in the process of `on_platform`."""

import os
from importlib import import_module
from types import SimpleNamespace

import torch

from tests.helpers.fakes.quantization import modelopt
from tests.helpers.rehearsal.on_gpu_platforms import DIALECTS, Builder
from vllm_kimi_plugin.formats import NVFP4
from vllm_kimi_plugin.formats.weight import QuantizedWeight
from vllm_kimi_plugin.kernels.reference import Reference, relative_error
from vllm_kimi_plugin.kernels.shapes import Activation, MoEShape

NO_ROTATION = torch.tensor([[1.0] * 32 + [0.0] * 32])


def write_v4_key(key, cache):
    from vllm.models.deepseek_v4.common.ops.fused_compress_quant_cache import compress_norm_rope_store_triton

    states, zero = key.new_zeros(1, 4, 512), torch.zeros(1, dtype=torch.int32)
    states[..., 128:256] = key
    compress_norm_rope_store_triton(
        states, 1, zero, torch.tensor([3]), zero.long(), zero[None], 4, 256, NO_ROTATION, cache,
        SimpleNamespace(slot_mapping=zero.long()), {}, 128, 64, 4, True, False, torch.ones(128), 0.0, 128, 128, 4,
    )  # fmt: skip


def write_v41_key(key, cache):
    from vllm.models.deepseek_v41.common.ops import indexer_k_norm_rope_store

    zero = torch.zeros(1, dtype=torch.int64)
    indexer_k_norm_rope_store(key[None].bfloat16(), zero, NO_ROTATION, torch.ones(128), 0.0, cache, zero, 1, False)


def indexer_errors(_builder):
    """Each of vLLM's writers, then its reader, against the key that was meant."""
    from vllm.v1.attention.ops.rocm_aiter_mla_sparse import FP8_DTYPE, cp_gather_indexer_k_quant_cache_triton

    key = torch.randn(128, generator=torch.Generator().manual_seed(0))
    key[0] = -1e-9
    errors, zero = [], torch.zeros(1, dtype=torch.int32)
    for write, block_size in ((write_v4_key, 1), (write_v41_key, 16)):
        cache = torch.zeros(1, block_size, 132, dtype=torch.uint8)
        write(key, cache)
        values, scale = torch.zeros(1, 128, dtype=FP8_DTYPE), torch.zeros(1, 4, dtype=torch.uint8)
        cp_gather_indexer_k_quant_cache_triton(cache, values, scale, zero[None], torch.tensor([0, 1]).int(), zero)
        read = values[0].float() * scale.view(torch.float32)[0]
        errors.append((relative_error(read[1:], key[1:] / key.square().mean().sqrt()), bool(read[0].isnan())))
    return errors


def modelopt_fp8_error(builder):
    """The weights that vLLM's kernel is given, against the checkpoint's."""

    def quantize(out, x, scale, _group_shape):  # A compiled op.
        limit = torch.finfo(out.dtype).max
        out.copy_((x.float() / scale).clamp(-limit, limit))

    torch.ops._C.static_scaled_fp8_quant = quantize
    with builder.model("modelopt-fp8") as quant_config:
        layer = builder.layer(quant_config, MoEShape(1, 1, 128, 128), device="cpu")
        stored = (896 * torch.rand(256, 128, generator=torch.Generator().manual_seed(0)) - 448).to(torch.float8_e4m3fn)
        layer.w13_weight.data[0] = stored
        layer.w13_input_scale.data.fill_(1)
        layer.w2_input_scale.data.fill_(1)
        layer.quant_method.process_weights_after_loading(layer)
    config = layer.quant_method.moe_quant_config
    return (
        relative_error(layer.w13_weight[0].float() * config.w1_scale[0], stored.float()),
        str(layer.w2_weight.dtype),
        float(config.a1_scale),
    )


def nvfp4_results(builder):
    """Raw products of 1 under multipliers of 1 and 4, from the tensors that vLLM's kernel is given."""
    results = []
    for dialect, activation in (
        ("modelopt-nvfp4", Activation()),
        ("nvfp4", Activation()),
        ("quark-nvfp4", Activation()),
        ("nvfp4", Activation(limit=3.0)),
    ):
        with builder.model(dialect, VLLM_KIMI_BACKEND="stock") as quant_config:
            layer = builder.layer(quant_config, MoEShape(1, 1, 16, 16, activation), device="cpu")
            for parameter in layer.parameters():
                parameter.data.fill_(0x22 if parameter.dtype == torch.uint8 else 1)
            if dialect == "nvfp4":
                layer.w13_weight_global_scale.data[0, 1] = 1 / 4
            else:
                layer.w13_weight_scale_2.data[0, 1] = 4
            layer.quant_method.process_weights_after_loading(layer)
        config = layer.quant_method.moe_quant_config
        w13 = QuantizedWeight(NVFP4, layer.w13_weight, layer.w13_weight_scale, config.g1_alphas.expand(1, 32))
        w2 = QuantizedWeight(NVFP4, layer.w2_weight, layer.w2_weight_scale, config.g2_alphas.expand(1, 16) / 16)
        route = torch.ones(1, 1)
        results.append(
            Reference()
            .moe(torch.eye(1, 16, dtype=torch.float32), w13, w2, route, route - 1, None, activation)[0, 0]
            .item()
        )
    return results


def before_and_after():
    from vllm_kimi_plugin.tools.dryrun.interpreter import fix_interpreter

    fix_interpreter()
    DIALECTS["modelopt-fp8"] = modelopt("FP8")
    os.environ["VLLM_KIMI_DISABLED_OVERLAYS"] = "all"
    builder, measures = Builder(), (indexer_errors, modelopt_fp8_error, nvfp4_results)
    from vllm_kimi_plugin.tools.overlay_states import overlay_states

    before, states = [measure(builder) for measure in measures], overlay_states()
    del os.environ["VLLM_KIMI_DISABLED_OVERLAYS"]
    for state in states:
        vars(import_module(state["target"])).pop("_kimi_overlays", None)
    # Asking twice must not apply twice.
    all_states = [{one["state"] for one in found} for found in (states, overlay_states(), overlay_states())]
    return all_states, before, [measure(builder) for measure in measures]
