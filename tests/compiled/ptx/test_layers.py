"""Every kernel of the plugin's for sm90, with both readers, and in every variant of `assembly`."""

from importlib import import_module
from itertools import product
from pkgutil import walk_packages

import pytest
import torch

from tests.helpers.cases.replay import *  # noqa: F403
from tests.helpers.cases.zero_points import *  # noqa: F403
from tests.helpers.kernels.hopper_layers import Layer
from vllm_kimi_plugin import kernels
from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.kernels.layout import BACKENDS
from vllm_kimi_plugin.tools.analysis.static import shipped_gemms


def families(backend):
    """Between them they launch every kernel. The formats take turns."""
    return [
        Layer("k2-tp8", "int4", backend, 1),
        Layer("k2-tp8", "int4", backend, 64),
        Layer("k2-tp8", "int4", backend, 2048)
        if backend == "w4a8"
        else Layer("k2-tp8", "nvfp4", backend, 1024, padded=True),
        Layer("v4-ep8", "mxfp4", backend, 64, batched=True),
        Layer("k2-mlp-down-tp8", "nvfp4", backend, 16),
    ]


def assert_overlaps_and_asks_for_weights_before_it_waits(layer, launches):
    assert all(launch.settled is not None for launch in launches), layer
    last = [launch for launch in launches if launch.name.endswith(("_down_kernel", "_linear_kernel"))][-1]
    assert last.prefetched.keys() == {"words_ptr", "scales_ptr"}, layer
    if layer.tokens == 1:
        # Both experts' weights, which at K2's width are all within the steps that are asked for.
        (words,) = (buffer for buffer in last.memory.buffers if buffer.name == "words_ptr")
        assert last.prefetched["words_ptr"] == set(range(words.nbytes // 128))


# Waiting changes every loop alike, so by default each way of waiting gets one reader.
@pytest.mark.parametrize(
    ("backend", "variant"),
    [
        *product(BACKENDS, ["fastest"]),
        ("w4a8", "step"),
        ("w4a16", "group"),
        pytest.param("w4a16", "step", marks=pytest.mark.slow),
        pytest.param("w4a8", "group", marks=pytest.mark.slow),
    ],
    indirect=["variant"],
)
def test_every_kernel(driver, backend, variant):
    for layer in families(backend):
        earlier = len(driver.launches)
        layer.check()
        if variant == "fastest" and layer.tokens <= 64:
            assert_overlaps_and_asks_for_weights_before_it_waits(layer, driver.launches[earlier:])
    modules = [import_module(one.name) for one in walk_packages(kernels.__path__, f"{kernels.__name__}.")]
    every = {name for one in modules for name in vars(one) if name.startswith("_") and name.endswith("_kernel")}
    assert {launch.name for launch in driver.launches} == every
    # Only the fastest lets a wgmma run on into the next turn of a loop.
    assert any(launch.carried for launch in driver.launches) == (variant == "fastest")


@pytest.mark.parametrize(
    "layer",
    [
        Layer("k3-tp8", "mxfp4", "w4a16", 2),
        Layer("k3-tp8", "mxfp4", "w4a8", 64, padded=True),
        Layer("k2-ep8", "nvfp4", "w4a16", 8),
        Layer("v4-tp8", "mxfp4", "w4a8", 8192, spans=True),
        Layer("k2-ep8", "nvfp4", "w4a8", 2048),
        Layer("k2-tp4", "int4", "w4a16", 64, torch.float16),
        Layer("k2-mlp-down-tp8", "mxfp4", "w4a16", 16, torch.float32),
        Layer("k2-mlp-down-tp8", "int4", "w4a8", 16, portable=True, padded=True),
    ],
    ids=str,
)
def test_other_shapes_and_dtypes(layer):
    layer.check()


@pytest.mark.parametrize(("tokens", "launches"), [(1, 3), (64, 4)])
def test_the_exact_reader_makes_no_pass_over_the_activations(driver, tokens, launches):
    Layer("k2-tp8", "int4", "w4a16", tokens).check()
    assert len(driver.launches) == launches
    assert "_operand_kernel" not in {launch.name for launch in driver.launches}


def default_layers():
    """One for each distinct GEMM that a default config has."""
    layouts = [Layer("", name, backend, 1).layout for name in FORMATS for backend in BACKENDS]
    gemms = shipped_gemms(layouts)
    layers = (Layer(gemm.workload, *gemm.layout.split("/")[:2], gemm.tokens) for gemm in gemms)
    return list(dict.fromkeys(layers))


@pytest.mark.slow
@pytest.mark.parametrize("layer", default_layers(), ids=str)
def test_every_default_config(layer):
    layer.check()


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("backend", "tokens"), [("w4a16", 1), ("w4a16", 64), ("w4a8", 2048)])
def test_the_portable_experts(name, backend, tokens):
    """A server falls back to these if the fast kernels fail their self-check."""
    Layer("k2-tp8", name, backend, tokens, portable=True).check()


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dtype"), [*product(BACKENDS, [torch.float32]), ("w4a8", torch.float16)], ids=str)
def test_experts_in_the_other_dtypes(backend, dtype):
    Layer("k2-tp8", "int4", backend, 64, dtype).check()


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 64, 8192])
@pytest.mark.parametrize("backend", BACKENDS)
def test_at_the_real_widths(backend, tokens):
    Layer("k2-tp8", "int4", backend, tokens, real=True).check()
