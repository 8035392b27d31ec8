import json
from dataclasses import replace

import pytest

from tests.helpers.fakes.quantization import CONFIGS
from tests.helpers.selection import DENSE, MOE, deployment, layer, select
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import MXFP4, MXFP8
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Uncovered
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS
from vllm_kimi_plugin.kernels.shapes import LinearShape
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.models.parts import Parallelism
from vllm_kimi_plugin.selection.aiter import SITU_ACTIVATIONS, precision_variables
from vllm_kimi_plugin.selection.backend import select_backend
from vllm_kimi_plugin.selection.request import Layer, layers_of
from vllm_kimi_plugin.settings import BACKENDS, Backend
from vllm_kimi_plugin.tools.catalog import CATALOG
from vllm_kimi_plugin.tuning.profile import Measurement, Profile


@pytest.mark.parametrize(
    ("dialect", "shape", "names"),
    [
        # On H100; on MI300X without AITER, and with it; on MI355X without, and with.
        ("nvfp4", "k2-tp8", "humming adaptive adaptive adaptive adaptive"),
        ("nvfp4", DENSE, "humming adaptive adaptive adaptive adaptive"),
        ("int4", "k2-tp8", "humming-fp8 adaptive adaptive adaptive flydsl"),
        ("int4", "k2-ep8", "humming-fp8 adaptive adaptive adaptive adaptive"),
        ("int4-g128", "k2-tp8", "humming-fp8 adaptive adaptive adaptive adaptive"),
        ("int4-g128", MOE._replace(intermediate=64), "adaptive adaptive adaptive adaptive adaptive"),
        ("int4-g64", DENSE, "machete adaptive adaptive adaptive adaptive"),
        ("w4afp8", "k2-tp8", "cutlass adaptive adaptive adaptive adaptive"),
        ("w4afp8", "k3-tp8", "adaptive adaptive adaptive adaptive adaptive"),
        ("quark-nvfp4", "k2-tp8", "humming adaptive adaptive adaptive adaptive"),
        ("k3", "k3-tp8", "humming-fp8 adaptive adaptive adaptive aiter"),
        ("k3", "k3-ep8", "humming-fp8 adaptive adaptive adaptive adaptive"),
        ("v4", "v4-tp1", "humming-fp8 adaptive aiter adaptive aiter"),
        ("quark-w4a8", "k2-tp8", "adaptive adaptive aiter adaptive aiter"),
        ("quark-mxfp4", DENSE, "humming adaptive adaptive adaptive aiter"),
        ("mxfp8", "k2-tp8", "fp8-compute fp8-compute aiter triton aiter"),
        ("fp8-block", "k2-tp8", "triton triton aiter triton aiter"),
    ],
)
def test_auto(dialect, shape, names):
    machines = [("h100", False), ("mi300x", False), ("mi300x", True), ("mi355x", False), ("mi355x", True)]
    assert [select(layer(dialect, shape), *machine).chosen.name for machine in machines] == names.split()


@pytest.mark.parametrize(("expanded", "backend"), [(50, "fp8-compute"), (51, "stock"), (None, "stock")])
def test_nvfp4_on_hopper_expands_into_half_of_the_memory(expanded, backend):
    chosen = select(layer(), "h200", expanded_bytes=expanded).chosen
    assert chosen.backend == backend
    assert ("=stock turns it off" if backend == "fp8-compute" else "vllm-kimi tune") in chosen.reason


@pytest.mark.parametrize(
    ("name", "aiter", "times", "winner"),
    [
        ("h100", False, {"adaptive": 1, "humming-fp8": 2}, "adaptive"),
        ("h100", False, {"adaptive": 1, "humming": 2}, "humming-fp8"),  # The rules' choice was not timed.
        ("mi355x", True, {"adaptive": 1, "triton": 2}, "flydsl"),
        ("h100", False, {"adaptive": 3, "humming": 1, "humming-fp8": 2}, "humming"),
        ("h100", False, {"adaptive": 2, "humming-fp8": 3, "fp8-compute": 1}, "adaptive"),  # The fastest does not fit.
        ("h100", False, {"adaptive": 1}, "humming-fp8"),  # There was no race.
        ("mi300x", True, {"adaptive": 2, "flydsl": 1}, "flydsl"),
        ("mi300x", False, {"adaptive": 2, "flydsl": 1}, "adaptive"),
    ],
)
def test_a_measurement_decides(name, aiter, times, winner):
    profile = Profile({("int4", MOE): dict.fromkeys(TOKEN_BUCKETS, Measurement(None, times))})
    assert select(layer("int4"), name, aiter, profile=profile).chosen.name == winner


@pytest.mark.parametrize("backend", ["adaptive", "w4a8", "w4a16", "fp8-compute", "stock"])
def test_a_named_backend_runs_on_hopper(backend):
    chosen = select(layer("int4"), "h200", backend=backend).chosen
    assert (chosen.backend, chosen.steered) == (backend, False)


@pytest.mark.parametrize(
    ("uncovered", "name", "cause"),
    [
        (layer(), "a100", "not an sm90"),
        (layer("int4", uncovered_feature="LoRA"), "h100", "LoRA"),
        (layer(user_choice="--moe-backend=marlin", user_kernel="marlin"), "mi300x", "--moe-backend=marlin"),
        (layer("int4", MOE._replace(intermediate=48)), "mi300x", "48"),
        (layer("int4", LinearShape(16, 2**17)), "mi300x", "limit"),
        (Layer(Uncovered("int4", "zero points", 4), MOE), "mi300x", "zero points"),
    ],
)
def test_what_we_cannot_run_is_stock_or_an_error(uncovered, name, cause):
    chosen = select(uncovered, name).chosen
    assert (chosen.backend, chosen.steered) == ("stock", False)
    assert cause in chosen.reason
    with pytest.raises(PluginError, match=f"VLLM_KIMI_BACKEND=w4a8 cannot be met.*{cause}"):
        select(uncovered, name, backend="w4a8")


@pytest.mark.parametrize("backend", ["adaptive", "w4a8", "fp8-compute"])
def test_fp8_layers_ignore_the_setting(backend):
    chosen = select(layer("fp8-block", DENSE), backend=backend).chosen
    assert chosen.backend == "stock"
    assert f"VLLM_KIMI_BACKEND={backend} is for 4-bit layers" in chosen.reason


@pytest.mark.parametrize("like", [MXFP4, MXFP8])
@pytest.mark.parametrize("name", ["h100", "mi300x", "mi355x"])
def test_a_new_format_reaches_no_kernel_that_does_not_know_it(like, name):
    new = Layer(Dialect(replace(like, name="new"), "quark"), MOE)
    assert select(new, name).chosen.name == "unknown"
    assert select(replace(new, stock="emulation"), name).chosen.backend not in ("adaptive", "w4a8", "w4a16")
    assert select(new, name, backend="fp8-compute").chosen.backend == "fp8-compute"
    for backend in ("adaptive", "w4a8", "w4a16"):
        with pytest.raises(PluginError, match=f"{backend} cannot be met for the new"):
            select(new, name, backend=backend)


@pytest.mark.parametrize(
    ("stock", "chosen"),
    [("humming", "humming-fp8"), ("marlin", "marlin"), ("emulation", "adaptive"), ("refuses", "adaptive")],
)
def test_vllms_answer_replaces_the_prediction(stock, chosen):
    assert select(layer("int4", stock=stock), "h100").chosen.name == chosen


def test_a_refused_candidate_gives_way_to_the_next():
    refused, order = {}, []
    while (chosen := select_backend(layer("v4", "v4-tp1"), deployment(aiter=True), refused).chosen).name != "triton":
        order.append(chosen.name)
        refused[chosen.name] = "refused"
    assert order == ["aiter", "adaptive", "w4a16"]


def test_a_ranking_without_the_rules_choice_says_so():
    times = Measurement(None, {"adaptive": 1, "fp8-compute": 2})
    profile = Profile({("int4", MOE): dict.fromkeys(TOKEN_BUCKETS, times)})
    assert "did not time humming-fp8" in select(layer("int4"), "h100", profile=profile).chosen.reason


def test_backends_are_equal_to_their_names():
    assert BACKENDS == ("auto", "w4a8", "w4a16", "fp8-compute", "stock", "adaptive")
    chosen = select(layer(), backend="w4a8").chosen.backend
    assert chosen is Backend.W4A8
    assert (f"{chosen}", repr(chosen), json.dumps({chosen: 1}), {"w4a8": 1}[chosen]) == (
        "w4a8",
        "'w4a8'",
        '{"w4a8": 1}',
        1,
    )


def test_flydsl_on_request_on_gfx942():
    requested = layer("int4", user_choice="--moe-backend=flydsl", user_kernel="flydsl")
    assert select(requested, aiter=True).chosen.steered
    with pytest.raises(PluginError, match="AITER is off"):
        select(requested)


def test_strict_precision():
    assert select(layer(), strict_precision=True).chosen.backend == "w4a16"
    assert select(layer("int4"), "h100", strict_precision=True).chosen.name == "humming"
    assert (
        select(Layer(replace(layer().scheme, weight_only=False), MOE), strict_precision=True).chosen.backend == "stock"
    )
    with pytest.raises(PluginError, match="VLLM_STRICT_QUANT_SCHEME"):
        select(layer(), strict_precision=True, backend="w4a8")


def test_old_nvfp4_values_name_a_stock_dense_kernel():
    dense, experts = (
        select(layer(shape=shape), backend="w4a8", nvfp4_backend="marlin").chosen for shape in (DENSE, MOE)
    )
    assert (dense.backend, dense.kernel, dense.steered) == ("stock", "marlin", True)
    assert (experts.backend, experts.steered) == ("stock", False)


def test_more_experts_than_routing_takes_go_to_stock():
    assert select(layer(shape=MOE._replace(experts=2**15))).chosen.backend == "adaptive"
    too_many = layer(shape=MOE._replace(experts=2**15 + 1))
    assert select(too_many).chosen.backend == "stock"
    with pytest.raises(PluginError, match="32769 experts on this rank"):
        select(too_many, backend="w4a8")


def test_deep_gemm_has_no_situ_for_converted_experts():
    kernels = [
        select(layer("mxfp4", shape), "h100", backend="fp8-compute").chosen.kernel for shape in ("k2-tp8", "k3-tp8")
    ]
    assert kernels == ["deep-gemm", "triton"]


@pytest.mark.parametrize(("is_fused", "name"), [(False, "flydsl"), (True, "adaptive")])
def test_flydsl_does_not_run_beside_the_fused_allreduce(is_fused, name):
    assert select(layer("int4"), "mi355x", aiter=True, fused_allreduce=is_fused).chosen.name == name


@pytest.mark.parametrize(("is_strict", "activations"), [(False, "a8w4"), (True, "a16w4")])
def test_a_strict_scheme_keeps_aiters_activations_at_16_bits(is_strict, activations):
    variables = precision_variables([layer("k3", "k3-tp8")], deployment("mi355x", True, strict_precision=is_strict), ())
    assert variables == {SITU_ACTIVATIONS: activations}


def test_a_models_layers_are_distinct_and_start_with_its_experts():
    """A first start that runs out of time has then raced what matters most."""
    model = describe_model({**CATALOG["k2"], "quantization_config": CONFIGS["nvfp4-a16"]})
    layers = layers_of(model.weights, Parallelism(8))
    assert len(layers) == len(set(layers)) > 2
    assert [one.is_moe for one in layers] == [True] + [False] * (len(layers) - 1)
