"""Short ways to describe layers, deployments and measurements to the selector."""

from tests.helpers.fakes.quantization import CONFIGS
from vllm_kimi_plugin.formats.dialects.compressed_tensors import KIMI_K3
from vllm_kimi_plugin.formats.dialects.deepseek_v4 import NATIVE
from vllm_kimi_plugin.formats.dialects.lookup import scheme_of
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.shapes import LinearShape
from vllm_kimi_plugin.selection.backend import select_backend
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.settings import Settings
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS
from vllm_kimi_plugin.tuning.profile import Profile

MOE, DENSE = WORKLOADS["k2-tp8"], LinearShape(4608, 7168)


def layer(dialect="nvfp4-a16", shape=MOE, **options):
    scheme = {"k3": KIMI_K3, "v4": NATIVE}.get(dialect) or scheme_of(
        {"quantization_config": CONFIGS[dialect]}, ["x"], True
    )
    return Layer(scheme, WORKLOADS.get(shape, shape), **options)


def deployment(gpu="mi300x", aiter=False, backend="auto", nvfp4_backend=None, **others):
    return Deployment(
        NAMED_GPUS.get(gpu), Settings(backend, nvfp4_backend), aiter, aiter, aiter, memory_bytes=100, **others
    )


def select(layer, *arguments, **options):
    return select_backend(layer, deployment(*arguments, **options))


def raced(number_format, precision="fp8", shape=MOE, **times):
    """Each contender's time for decode and for prefill."""
    race = {
        tokens: {name.replace("_", "-"): pair[tokens > 256] for name, pair in times.items()} for tokens in (16, 1024)
    }
    return Profile(races={(number_format, shape, precision): race})
