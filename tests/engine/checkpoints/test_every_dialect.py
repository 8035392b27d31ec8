"""Every dialect loads on every backend, from a tiny checkpoint with all the tensors that a published one has.

The default run gives each pair of dialect and backend one GPU, in turn. `-m slow` runs the other two.
"""

import itertools

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.engine.dialects import DIALECTS
from tests.helpers.engine.engines import EXACT, engine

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


def experts_of(choices):
    [experts] = [choice for choice in choices if choice["kind"] == "MoE experts"]
    return experts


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
def test_it_loads_and_the_log_names_what_was_built(checkpoints, request, dialect, backend, gpu):
    (folder, model), number_format = checkpoints(dialect), DIALECTS[dialect][0]
    options = {"language_model_only": True, "enable_prefix_caching": False} if dialect == "k3" else {}
    with engine(folder, options, gpu=gpu, backend=backend, kernels="reference") as running:
        choices, log = running.choices(), running.log()
        computing = built(running.model)
        # Decode takes other matrices of MLA than prefill, and only `adaptive` reads the two differently.
        # So the quick cases leave out the other backends' decode.
        decodes = experts_of(choices)["backend"] == "adaptive" or request.node.get_closest_marker("slow")
        gaps = running.ask(new_tokens=2 if decodes else 1).gaps(model) if model else None
    assert {(choice["kind"], logged_as(choice)) for choice in choices} == computing

    experts = experts_of(choices)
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
