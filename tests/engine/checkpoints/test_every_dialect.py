"""Every dialect loads on every backend, from a tiny checkpoint with all the tensors that a published one has.

The default run gives each pair of dialect and backend one GPU, in turn. `-m slow` runs the other two.
"""

import itertools

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.engine.engines import EXACT, engine

# The experts' format, and the tensors that each of their matrices has.
DIALECTS = {
    "int4": ("int4", "weight_packed weight_scale weight_shape"),
    "mxfp4": ("mxfp4", "weight_packed weight_scale"),
    "nvfp4": ("nvfp4", "weight_packed weight_scale weight_global_scale"),
    "nvfp4-w4a4": ("nvfp4", "weight_packed weight_scale weight_global_scale input_global_scale"),
    "mxfp8": ("mxfp8", "weight weight_scale"),
    "modelopt-nvfp4": ("nvfp4", "weight weight_scale weight_scale_2 input_scale"),
    "modelopt-w4a16": ("nvfp4", "weight weight_scale weight_scale_2"),
    "modelopt-mixed": ("nvfp4", "weight weight_scale weight_scale_2 input_scale"),
    "modelopt-mxfp8": ("mxfp8", "weight weight_scale"),
    "quark-mxfp4": ("mxfp4", "weight weight_scale"),
    "quark-w4a8": ("int4", "weight weight_scale weight_scale_2 weight_zero_point_2"),
    "quark-w8a8": ("fp8-channel", "weight weight_scale"),
    "k3": ("mxfp4", "weight_packed weight_scale"),
    "v4": ("mxfp4", "weight scale"),
    "v4-nvfp4": ("nvfp4", "weight weight_scale weight_scale_2 input_scale"),
    "quark-nvfp4": ("nvfp4", "weight weight_scale weight_scale_2 input_scale_2"),
    "llmc-w4a16": ("int4", "weight_packed weight_scale weight_shape"),
    "llmc-w4a16-g64": ("int4", "weight_packed weight_scale weight_shape"),
    "llmc-w4afp8": ("int4", "weight weight_scale"),
    "llmc-w4afp8-packed": ("int4", "weight_packed weight_scale weight_shape"),
    "llmc-w4a16-asym": ("int4-zp-g128", "weight_packed weight_scale weight_shape weight_zero_point"),
    "gptq": ("int4-fp16-g128", "qweight scales qzeros g_idx"),
    "gptq-zp": ("int4-zp-g64", "qweight scales qzeros g_idx"),
    "gptq-v2-zp": ("int4-zp-g32", "qweight scales qzeros g_idx"),
    "awq": ("int4-zp-g128", "qweight scales qzeros"),
    "auto-round": ("int4-fp16-g128", "qweight scales qzeros"),
    "auto-round-zp": ("int4-zp-g32", "qweight scales qzeros"),
    "auto-round-awq": ("int4-zp-g64", "qweight scales qzeros"),
}
BACKENDS = ("auto", "w4a8", "w4a16", "fp8-compute", "stock", "adaptive")
GPUS = ("h200", "mi300x", "mi355x")
CASES = [
    pytest.param(dialect, backend, gpu, marks=[pytest.mark.slow] if (i + j + k) % len(GPUS) else [])
    for (i, dialect), (j, backend), (k, gpu) in itertools.product(*map(enumerate, (DIALECTS, BACKENDS, GPUS)))
]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_checkpoint_has_every_tensor(checkpoints, dialect):
    names = load_file(checkpoints(dialect)[0] / "model.safetensors")
    assert {name.rpartition(".")[2] for name in names if ".experts.0." in name} == set(DIALECTS[dialect][1].split())


def computes_with(method):
    """In the dry run, the exact reference stands in for stock's 4-bit kernels."""
    name = type(method).__name__
    if name in ("KimiMoEMethod", "KimiLinearMethod"):
        return "adaptive" if method.kernel.exact_tokens else "w4a8" if method.kernel.reference.fp8 else "exact"
    return "fp8-compute" if name.startswith("KimiFp8") else "vllm"


def logged_as(choice):
    if choice["backend"] == "stock":
        return "exact" if "on the torch reference" in choice["why"] else "vllm"
    return {"w4a16": "exact"}.get(choice["backend"], choice["backend"])


def built(model):
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase

    return {
        ("MoE experts" if isinstance(module, RoutedExperts) else "linear layers", computes_with(module.quant_method))
        for module in model.modules()
        if isinstance(module, RoutedExperts | LinearBase) and "Unquantized" not in type(module.quant_method).__name__
    }


@pytest.mark.parametrize(("dialect", "backend", "gpu"), CASES)
@torch.no_grad()
def test_it_loads_and_the_log_names_what_was_built(checkpoints, dialect, backend, gpu):
    (folder, model), number_format = checkpoints(dialect), DIALECTS[dialect][0]
    options = {"language_model_only": True, "enable_prefix_caching": False} if dialect == "k3" else {}
    with engine(folder, options, gpu=gpu, backend=backend, kernels="reference") as running:
        choices, log = running.choices(), running.log()
        computing = built(running.model)
        gaps = running.ask().gaps(model) if model else None
    assert {(choice["kind"], logged_as(choice)) for choice in choices} == computing

    [experts] = [choice for choice in choices if choice["kind"] == "MoE experts"]
    assert experts["format"] == number_format
    is_4_bit = "4" in number_format
    if backend == "stock" or (backend != "auto" and is_4_bit) or (backend, number_format) == ("fp8-compute", "mxfp8"):
        assert experts["backend"] == backend
    for choice in choices:
        assert backend in ("auto", choice["backend"]) or f"VLLM_KIMI_BACKEND={backend}" in choice["why"]
    assert (experts["kernel"] == "plugin") == (experts["backend"] in ("adaptive", "w4a8", "w4a16"))
    assert "could not be checked" not in log
    assert experts["backend"] == "stock" or "matches its checkpoint" in log
    if gaps is not None:
        assert gaps.max() < EXACT if {how for _, how in computing} <= {"exact", "adaptive"} else gaps.median() < 0.15
