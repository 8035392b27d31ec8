from dataclasses import replace

import pytest

from tests.kernels.cases import each_format
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import INT4, MXFP4, NVFP4
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Uncovered
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape
from vllm_kimi_plugin.selection.backend import select_backend
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.settings import Settings

MOE, DENSE = MoEShape(384, 8, 7168, 256), LinearShape(4608, 7168)


def layer(number_format=NVFP4, shape=MOE, **options):
    return Layer(Dialect(number_format, "weight"), shape, **options)


def select(layer, gpu="mi300x", aiter=False, strict=False, **settings):
    return select_backend(layer, Deployment(NAMED_GPUS.get(gpu), Settings(**settings), aiter, strict))


@each_format
@pytest.mark.parametrize("shape", [MOE, DENSE])
@pytest.mark.parametrize(("name", "backend"), [("h100", "stock"), ("mi300x", "w4a8"), ("mi355x", "w4a8")])
def test_auto(number_format, shape, name, backend):
    selection = select(layer(number_format, shape), name)
    assert (selection.chosen.backend, selection.required) == (backend, False)


@pytest.mark.parametrize(
    ("number_format", "shape", "name", "backend"),
    [(INT4, MOE, "mi355x", "stock"), (MXFP4, DENSE, "mi355x", "stock"), (INT4, MOE, "mi300x", "w4a8")],
)
def test_an_installed_vendor_kernel_is_not_displaced(number_format, shape, name, backend):
    assert select(layer(number_format, shape), name, aiter=True).chosen.backend == backend


@pytest.mark.parametrize("backend", ["w4a8", "w4a16", "stock"])
def test_a_named_backend_runs_on_hopper(backend):
    assert select(layer(), "h200", backend=backend).chosen.backend == backend


@pytest.mark.parametrize(
    ("uncovered", "name", "cause"),
    [
        (layer(), "a100", "not an sm90"),
        (layer(uncovered_feature="LoRA"), "mi300x", "LoRA"),
        (layer(user_choice="--moe-backend=marlin"), "mi300x", "--moe-backend=marlin"),
        (layer(INT4, MOE._replace(intermediate=48)), "mi300x", "48"),
        (layer(INT4, LinearShape(16, 2**17)), "mi300x", "limit"),
        (Layer(Uncovered("int4", "zero points", four_bit=True), MOE), "mi300x", "zero points"),
    ],
)
def test_what_we_cannot_run_is_stock_or_an_error(uncovered, name, cause):
    chosen = select(uncovered, name).chosen
    assert chosen.backend == "stock"
    assert cause in chosen.reason
    with pytest.raises(PluginError, match=f"VLLM_KIMI_BACKEND=w4a8 cannot be met.*{cause}"):
        select(uncovered, name, backend="w4a8")


def test_8_bit_layers_ignore_the_setting():
    assert select(Layer(Uncovered("fp8", "8-bit", four_bit=False), DENSE), backend="w4a8").chosen.backend == "stock"


def test_strict_precision():
    assert select(layer(), strict=True).chosen.backend == "w4a16"
    assert select(Layer(replace(layer().scheme, weight_only=False), MOE), strict=True).chosen.backend == "stock"
    with pytest.raises(PluginError, match="VLLM_STRICT_QUANT_SCHEME"):
        select(layer(), strict=True, backend="w4a8")


def test_old_nvfp4_values_name_a_stock_dense_kernel():
    dense, experts = (select(layer(shape=shape), backend="w4a8", nvfp4_backend="marlin") for shape in (DENSE, MOE))
    assert (dense.chosen.backend, dense.stock_kernel) == ("stock", "marlin")
    assert (experts.chosen.backend, experts.stock_kernel) == ("stock", None)
