"""What to do about an error. Many of vLLM's own messages say; the others are matched here."""

import re
import traceback
from pathlib import Path

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.settings import BACKEND
from vllm_kimi_plugin.tools.planner.layouts import GPUS_PER_NODE

UNSURE = "This may be no fault of the deployment: vLLM may want what only a real GPU has. --verbose shows where."
_PLAN = "`vllm-kimi plan MODEL --gpu GPU` lists the layouts that fit."
_NODES = (
    f"A node has {GPUS_PER_NODE} GPUs. For more, give every node --nnodes, --node-rank and --master-addr, and all "
    "but the first --headless."
)
_TOO_LONG, _TOO_FULL = "estimated maximum model length", "No available memory|weights take|[Cc]annot auto-fit"
OUT_OF_MEMORY = f"{_TOO_LONG}|{_TOO_FULL}|KV cache is needed"
_NO_HARDWARE = (
    r"Mock|[Mm]eta tensor|_OpNamespace|rehearsal has no answer|libcuda|libamdhip|NVIDIA driver|NVML|No (CUDA|HIP) GPUs"
    r"|CUDA error|CUDA driver|not compiled with"
    # With no image processor, vLLM takes every model for a text model.
    r"|must serve a multi-modal model"
)
_BAD_PARSER = "invalid (tool call|reasoning) parser"
_REFUSALS = (ValueError, AssertionError, RuntimeError)
# The first match counts.
_FIXES = {
    f"^PluginError: vllm serve:|{_BAD_PARSER}": "`vllm serve --help=all` lists the flags.",
    r"^PluginError: (cannot read|.* is no file or folder)": "Name a folder, a config.json or a hub id.",
    r"^PluginError: --config": "Correct that file, or give its options as flags.",
    r"trust_remote_code|does not recognize this architecture|are not supported for now": (
        "This vLLM has no class of its own for the model, and a rehearsal runs no code of the checkpoint's. "
        "Try a newer vLLM."
    ),
    _TOO_LONG: ("Add --max-model-len=auto, lower --max-num-batched-tokens, or use more GPUs. " + _PLAN),
    _TOO_FULL: "Use more GPUs, or larger ones. " + _PLAN,
    r"World size|GPUs on one node": _NODES,
    r"\b[Rr]ay\b": "Install Ray on every node, or drop it. " + _NODES,
    r"\bDCP\b": "Drop --decode-context-parallel-size.",
    r"divisible|divide": "Choose another --tensor-parallel-size. " + _PLAN,
    r"(?i)moe.backend.*(not support|is not)|No .*MoE backend": (
        f"Drop --moe-backend and {BACKEND}=stock if you gave them. If not, drop the feature that the error names."
    ),
    r"(?i)attention backend|Selected backend": (
        "Drop --attention-backend, --block-size or --kv-cache-dtype, whichever the error names."
    ),
    r"(?i)speculative|\bMTP\b|dspark|eagle": "Drop --speculative-config, or name a draft that this checkpoint has.",
}


def _is_from(error: BaseException, *folder: str) -> list[bool]:
    """Say for each frame of the traceback whether it is in that folder or file of the plugin's."""
    parent = Path(__file__).parents[2].joinpath(*folder)
    return [Path(frame.filename).is_relative_to(parent) for frame in traceback.extract_tb(error.__traceback__)]


def fix_for(error: BaseException) -> str:
    """Say what to do. UNSURE means that the error may come from the rehearsal, and not from the command."""
    text = f"{type(error).__name__}: {error}"
    is_in_plugin, is_in_stand_in = (any(_is_from(error, folder)[-1:]) for folder in ("integration", "tools"))
    is_refusal = isinstance(error, _REFUSALS) or re.search(_BAD_PARSER, text)
    if not isinstance(error, PluginError) and (
        re.search(_NO_HARDWARE, text) or is_in_stand_in or not (is_refusal or is_in_plugin)
    ):
        return UNSURE
    if fix := next((fix for pattern, fix in _FIXES.items() if re.search(pattern, text)), None):
        return fix
    if isinstance(error, PluginError):
        return "Change what the error names."
    if any(_is_from(error, "integration", "takeover.py")) or is_in_plugin:
        return f"Try {BACKEND}=stock, or drop the flag that the error names. If stock builds, report this as a bug."
    return "vLLM refuses this. Drop the flag that the error names; --verbose shows where it was raised."
