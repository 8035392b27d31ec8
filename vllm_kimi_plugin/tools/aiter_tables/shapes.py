"""The GEMMs that the models ask of AITER."""

from collections.abc import Iterable
from typing import Any

from vllm_kimi_plugin.kernels.shapes import STEP, LinearShape
from vllm_kimi_plugin.models.parts import Experts, Family, Matrix, Model, Parallelism
from vllm_kimi_plugin.tuning.aiter_tables.table import POWERS_OF_TWO, PRESHUFFLED, TableKind

TENSOR_SIZES = (1, 2, 4, 8)
_V4_PRESHUFFLED = ("fused_wqa_wkv", "wo_b", "gate_up_proj")
# V4 runs the first as a batched product. The others are K3's, whose parts do not fill FP8 blocks.
_NEVER_FP8_GEMMS = ("wo_a", "in_proj", "f_a_proj", "f_b_proj")
_BF16 = "torch.bfloat16"
# The activation, then the dtypes of activations and weights, and the scales' grain.
_EXPERTS = {
    Family.KIMI_K2: ("Silu", _BF16, "torch.int4", "per_1x32"),
    Family.KIMI_K3: ("Situv2", _BF16, "torch.float4_e2m1fn_x2", "per_1x32"),
    Family.DEEPSEEK_V4: ("Silu", _BF16, "torch.float4_e2m1fn_x2", "per_1x32"),
    Family.DEEPSEEK_V32: ("Silu", "{fp8}", "{fp8}", "per_1x128"),
}


def _matrices(model: Model) -> list[Matrix]:
    return [part for part in model.weights if isinstance(part, Matrix)]


def fp8_shapes(model: Model, kind: TableKind, tensor_sizes: Iterable[int] = TENSOR_SIZES) -> list[LinearShape]:
    """Return the shapes that the model's dense layers would ask of this table, if they were block FP8."""
    preshuffled = _V4_PRESHUFFLED if model.family == Family.DEEPSEEK_V4 else ()
    parts = [part for part in _matrices(model) if (part.name in preshuffled) == (kind == PRESHUFFLED)]
    shapes = {one.shape(Parallelism(n)) for n in tensor_sizes for one in parts if one.name not in _NEVER_FP8_GEMMS}
    return sorted(shape for shape in shapes if shape.inputs % STEP == 0)


def gemm_inputs(shapes: Iterable[LinearShape]) -> list[dict[str, Any]]:
    return [{"M": m, "N": n, "K": k} for n, k in sorted(set(shapes)) for m in POWERS_OF_TWO]


def bf16_inputs(models: Iterable[Model]) -> list[dict[str, Any]]:
    shapes = (part.shape(Parallelism(ranks)) for model in models for part in _matrices(model) for ranks in TENSOR_SIZES)
    fixed = {"bias": False, "dtype": _BF16, "outdtype": _BF16, "scaleAB": False, "bpreshuffle": False}
    return [{**row, **fixed} for row in gemm_inputs(shapes)]


def moe_inputs(models: Iterable[Model], fnuz: bool) -> list[dict[str, Any]]:
    """Return the rows that AITER's MoE tuner takes for these models' experts."""
    rows, fp8 = [], "torch.float8_e4m3fnuz" if fnuz else "torch.float8_e4m3fn"
    for model in models:
        experts = next(part for part in model.weights if isinstance(part, Experts))
        activation, inputs, weights, grain = (text.format(fp8=fp8) for text in _EXPERTS[model.family])
        fixed = {
            "act_type": f"ActivationType.{activation}", "dtype": _BF16, "q_dtype_a": inputs, "q_dtype_w": weights,
            "q_type": f"QuantType.{grain}", "use_g1u1": 1, "doweight_stage1": 0,
        }  # fmt: skip
        for shape in (experts.shape(Parallelism(ranks)) for ranks in TENSOR_SIZES):
            sizes = {"model_dim": shape.hidden, "inter_dim": shape.intermediate, "expert": shape.experts}
            rows += [{"token": tokens, **sizes, "topk": shape.top_k, **fixed} for tokens in POWERS_OF_TWO]
    return rows
