"""Check the kernels against their reference on this machine, and gather what a bug report needs."""

import os
import platform
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from vllm_kimi_plugin import __version__, register, settings
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats import KERNEL_FORMATS
from vllm_kimi_plugin.hardware import NAMED_GPUS, Gpu, detect_gpu
from vllm_kimi_plugin.integration.patches import probes, versions
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape, Shape
from vllm_kimi_plugin.selection.features import Feature
from vllm_kimi_plugin.selection.gauges import PREFIX, Gauges
from vllm_kimi_plugin.tools.bench.workloads import WORKLOADS
from vllm_kimi_plugin.tools.gauges import merge_workers, samples_of
from vllm_kimi_plugin.tools.progress import progress
from vllm_kimi_plugin.tools.server import fetch
from vllm_kimi_plugin.tuning.profile import installed_versions

if TYPE_CHECKING:
    from vllm_kimi_plugin.kernels.layout import Layout

# Together these reach every activation and the dense kernel.
_LAYERS = {
    "int4": ("k2-tp8",),
    "int4-zp-g128": ("k2-mlp-down-tp8",),
    "mxfp4": ("k3-tp8", "v4-tp8"),
    "nvfp4": ("v4-tp8", "k2-mlp-down-tp8"),
}


def server_report(address: str) -> Gauges:
    """Return a server's gauges without the model's name, which may be a private path.

    The address may be that of `/v1` or `/metrics`.
    """
    url = address.strip() if "://" in address else f"http://{address.strip()}"
    url = url.rstrip("/").removesuffix("/v1").removesuffix("/metrics")
    try:
        parts = urlsplit(url)
        is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username
    except ValueError:
        is_address = False
    if not is_address:
        raise PluginError("--server takes an address such as http://127.0.0.1:8000, with no user name")
    page = fetch(f"{url}/metrics", seconds=30)
    try:
        gauges = merge_workers(samples_of(page, PREFIX))
    except ValueError as error:
        raise PluginError(f"{url}/metrics is not a page of Prometheus metrics: {error}") from error
    if not gauges:
        raise PluginError(f"{url} has no {PREFIX}* gauges. Does it run the plugin? VLLM_PLUGINS must allow vllm_kimi.")
    return gauges


def _small(shape: Shape) -> Shape:
    return MoEShape(2, 2, 128, 128, shape.activation) if isinstance(shape, MoEShape) else LinearShape(128, 128)


def _check(gpu: Gpu, layout: "Layout", workload: str, on_gpu: bool) -> dict[str, Any]:
    import torch

    from vllm_kimi_plugin.kernels.schedule import by_reader
    from vllm_kimi_plugin.kernels.selfcheck.layers import check_layer
    from vllm_kimi_plugin.tuning.defaults import default_schedule

    shape = WORKLOADS[workload] if on_gpu else _small(WORKLOADS[workload])
    schedule = default_schedule(gpu, layout, torch.bfloat16, shape)
    if isinstance(shape, MoEShape):
        # These layers' kernels do not depend on the number of experts, and a server may hold most of the GPU's memory.
        shape = shape._replace(experts=min(shape.experts, 32))
    result = {"layout": str(layout), "layer": workload, "error": None, "failure": None}
    device = "cuda" if on_gpu else "cpu"
    try:
        errors = [
            check_layer(reader, shape, (configs[0], configs[-1]) if on_gpu else configs[:1], torch.bfloat16, device)
            for reader, configs in by_reader(layout, schedule)
        ]
        return {**result, "error": max(errors)}
    except Exception as error:  # Triton and its assemblers raise many kinds.
        # Their messages hold paths.
        return {**result, "failure": f"{type(error).__name__}: {error}".replace(os.path.expanduser("~"), "~")}


def _in_vllm(as_fnuz: bool) -> tuple[list[dict[str, str]], list[dict[str, Any]]]:
    """Return the overlays' states, and the features that this vLLM cannot give."""
    if not find_spec("vllm"):
        return [], []
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    register()
    from vllm_kimi_plugin.tools.overlay_states import overlay_states

    known = versions.SUPPORTED.get(versions.release_of(installed_versions().get("vllm", "")), {})
    # The rehearsal's names are those of a GPU platform, so `rehearse` probes them itself.
    gaps = probes.gaps(one for one in Feature if one != Feature.REHEARSE)
    missing = [{"feature": str(one), "why": cause, "expected": one in known} for one, cause in gaps.items()]
    return overlay_states(as_fnuz), missing


def check_machine(portable: bool, address: str | None) -> dict[str, Any]:
    """Check the fast or the portable kernels and the overlays, and ask the server at `address` what it chose."""
    server = None if address is None else server_report(address)
    chosen = {name: os.environ[name] for name in (*settings.CHOICES, settings.DISABLED_OVERLAYS) if name in os.environ}
    dry_run = settings.read_settings().dry_run
    real_gpu = None if dry_run else detect_gpu()
    if real_gpu:
        import torch

        gpu, where = real_gpu, f"{torch.cuda.get_device_name()} ({real_gpu.arch.name}, {real_gpu.units} units)"
    else:
        from vllm_kimi_plugin.tools.dryrun.environment import enter_dry_run

        os.environ[settings.DRY_RUN] = dry_run = dry_run or "mi300x"
        enter_dry_run()
        from vllm_kimi_plugin.tools.dryrun.interpreter import fix_interpreter

        fix_interpreter()
        gpu, where = NAMED_GPUS[dry_run], f"none; small layers ran in Triton's interpreter as {dry_run}"
    from vllm_kimi_plugin.kernels.layout import Layout

    cases = [
        (Layout(KERNEL_FORMATS[name], backend, gpu.arch, portable), workload)
        for backend in settings.TRITON_BACKENDS
        for name, workloads in _LAYERS.items()
        for workload in workloads
    ]
    kernels = [_check(gpu, *case, on_gpu=real_gpu is not None) for case in progress(cases, "Checking")]
    overlays, missing = _in_vllm(as_fnuz=real_gpu is None and gpu.arch.fnuz)
    passed = not any(one["failure"] for one in kernels) and not any("UNRECOGNIZED" in one["state"] for one in overlays)
    passed &= all(one["expected"] for one in missing)
    installed = {"vllm-kimi-plugin": __version__, "python": platform.python_version(), **installed_versions()}
    facts = {"versions": installed, "gpu": where, "settings": chosen}
    return {**facts, "kernels": kernels, "overlays": overlays, "missing": missing, "server": server, "passed": passed}
