"""What is served has its proxy fences, whichever Triton wrote it. CI runs this under Triton 3.6 too."""

from unittest import mock

import pytest
import triton

from tests.helpers.kernels.hopper_layers import Layer
from tests.helpers.ptx_interpreter.errors import Fault
from vllm_kimi_plugin.kernels.hopper import assembly

LAYERS = [
    Layer("k2-tp8", "int4", "w4a16", 1),
    Layer("k2-tp8", "int4", "w4a16", 64),
    Layer("k2-ep8", "int4", "w4a16", 2048),
    Layer("k2-mlp-down-tp8", "nvfp4", "w4a8", 16),
    Layer("k2-tp8", "int4", "w4a8", 2048),
]


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_a_layer_is_right(layer):
    layer.check()


@pytest.mark.parametrize("variant", ["step"], indirect=True)
@pytest.mark.usefixtures("variant")
def test_only_triton_3_6_needs_fences_added():
    with mock.patch.object(assembly, "with_proxy_fences", str):
        if triton.__version__.startswith("3.6."):
            with pytest.raises(Fault, match=r"no fence\.proxy\.async"):
                LAYERS[-1].check()
        else:
            LAYERS[-1].check()


@pytest.mark.parametrize("variant", ["step", "group"], indirect=True)
@pytest.mark.usefixtures("variant")
def test_fences_that_were_taken_out_are_put_back(driver):
    def edit(ptx):
        # Those that follow a plain store to shared memory are in every Triton's PTX.
        before, loop, after = ptx.partition("cp.async.wait_group")
        return assembly.with_proxy_fences(before + loop + after.replace("fence.proxy.async.shared::cta;", ""))

    driver.edit = edit
    LAYERS[-1].check()
