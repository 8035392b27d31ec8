"""vLLM moves weights after they are converted: it offloads them, and loads them again."""

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.engine.engines import engine
from vllm_kimi_plugin.errors import PluginError

# One for each way of naming and scaling the tensors.
DIALECTS = ("int4", "nvfp4-w4a4", "modelopt-nvfp4", "quark-w4a8", "llmc-w4afp8")
BACKENDS = ("adaptive", "fp8-compute")


class Accelerator(str):
    """The CPU, under a type that makes vLLM treat it as a GPU."""

    __slots__ = ()
    type = "cuda"


def converted(model):
    return [module for module in model.modules() if type(getattr(module, "quant_method", 0)).__name__[:4] == "Kimi"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_offloaded_weights_stay_offloaded(checkpoints, dry_run, monkeypatch, dialect, backend):
    """Under both of vLLM's offloaders, which note the parameters before loading and find them again by name."""
    from vllm.model_executor.model_loader import utils
    from vllm.model_executor.offloader.prefetch import _CpuParamOffloader

    loading_context, prefetched = utils.device_loading_context, {}

    def as_if_offloaded(module, _device):
        prefetched[module] = [_CpuParamOffloader(module, name) for name, _ in module.named_parameters()]
        for parameter in module.parameters():
            parameter._vllm_is_uva_offloaded = True
        return loading_context(module, Accelerator("cpu"))

    monkeypatch.setattr(utils, "device_loading_context", as_if_offloaded)
    monkeypatch.setattr(utils, "get_accelerator_view_from_cpu_tensor", lambda tensor: tensor)
    folder, model = checkpoints(dialect)
    with engine(folder, backend=backend, kernels="reference") as running:
        assert running.ask().gaps(model).median() < 0.15
        modules = converted(running.model)
    assert len(modules) == 5
    for module in modules:
        for offloader in prefetched[module]:
            offloader.sync_cpu_storage()
        by_prefetch = [one._param for one in prefetched[module] if not one._param_deleted]
        by_uva = [one for one in module.parameters() if getattr(one, "_vllm_is_uva_offloaded", False)]
        for offloaded in (by_prefetch, by_uva):
            assert sum(one.nbytes for one in offloaded) > 0.94 * sum(one.nbytes for one in module.parameters())


def reload(running, **source):
    running.llm.collective_rpc("reload_weights", kwargs=source)
    running.llm.reset_prefix_cache()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_reload_restores_the_weights_in_place(checkpoints, dialect, backend):
    """As after level-2 sleep, which discards them. CUDA graphs hold their addresses."""
    with engine(checkpoints(dialect)[0], backend=backend, kernels="reference") as running:
        expected, addresses = running.ask(), [one.data_ptr() for one in running.model.parameters()]
        for _ in range(2):
            for module in converted(running.model):
                for parameter in module.parameters(recurse=False):
                    parameter.data.view(torch.uint8).zero_()
            reload(running)
            assert running.ask() == expected
        assert sorted(one.data_ptr() for one in running.model.parameters()) == sorted(addresses)


def test_a_reload_is_checked_like_the_first_load(checkpoints):
    folder = checkpoints("int4")[0]
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.5.up_proj.weight_scale"]
    with (
        engine(folder, kernels="reference") as running,
        pytest.raises(PluginError, match=r"weight_scale of expert 5's up projection \(w3\) is missing"),
    ):
        reload(running, weights_iterator=tensors.items())
