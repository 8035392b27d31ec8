"""Give a Hopper kernel that has wgmmas its proxy fences, and machine code without the race in `wgmma_hazards`.

Triton's PTX is assembled again here. No setting of Triton's changes, so other kernels are not affected.
"""

import hashlib
import logging
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime.cache import get_cache_manager

from vllm_kimi_plugin.errors import PluginError, logger
from vllm_kimi_plugin.kernels.hopper.assemblers import fixed_ptxas, version_of
from vllm_kimi_plugin.kernels.hopper.sass import UnreadableCodeError, listing, parse
from vllm_kimi_plugin.kernels.hopper.wgmma_hazards import find_hazards

_COMMIT = "wgmma.commit_group.sync.aligned;"
_WAIT_FOR_ALL = "wgmma.wait_group.sync.aligned 0;"
# A wait, with no other between it and the next branch.
_LAST_WAIT = re.compile(r"wgmma\.wait_group\.sync\.aligned \d+;(?=(?:(?!wgmma\.wait_group).)*?\sbra\b)", re.DOTALL)
# From a commit up to the line of the next branch, with no wait between them. A loop of two steps a turn ends so.
_UNAWAITED = re.compile(r"wgmma\.commit_group(?:(?!wgmma\.).)*?\n(?=\s*(?:@\S+ )?bra\b)", re.DOTALL)
# From a wait for copies up to the next wgmma, with no proxy fence between them.
_UNFENCED = re.compile(r"cp\.async\.wait_group(?:(?!fence\.proxy\.async).)*?(?=wgmma\.fence)", re.DOTALL)


def with_proxy_fences(ptx: str) -> str:
    """Add a proxy fence between cp.async and wgmma, without which the wgmma may miss what is in shared memory.

    Triton 3.6 leaves it out (https://github.com/triton-lang/triton/pull/9610). It goes where later Tritons put it.
    """
    return _UNFENCED.sub(r"\g<0>fence.proxy.async.shared::cta;\n\t", ptx)


def wait_after_each_step(ptx: str) -> str:
    """Add waits, so that no wgmma runs on into the next turn of the loop, which is where ptxas loses track of it."""
    return _UNAWAITED.sub(rf"\g<0>\t{_WAIT_FOR_ALL}\n", _LAST_WAIT.sub(_WAIT_FOR_ALL, ptx))


def wait_after_each_group(ptx: str) -> str:
    """Nothing runs beside a group of wgmmas. Slower, but safe without reading the result."""
    return ptx.replace(_COMMIT, f"{_COMMIT}\n\t{_WAIT_FOR_ALL}")


@cache
def _say(level: int, message: str) -> None:
    logger.log(level, "vllm-kimi: %s", message)


def _assemble(kernel: CompiledKernel, ptx: str, ptxas: knobs.NvidiaTool) -> CompiledKernel:
    """`kernel`, with the code that `ptxas` makes of `ptx`."""
    if ptx == kernel.asm["ptx"] and ptxas == knobs.nvidia.ptxas:
        return kernel
    options = ["-lineinfo", "--gpu-name=sm_90a", f"--fmad={str(kernel.metadata.enable_fp_fusion).lower()}"]
    if version_of(ptxas) >= (12, 9):
        options.append("--regAllocOptLevel=2")  # As Triton 3.8 does, against another fault of ptxas 13.
    options += (kernel.metadata.ptx_options or "").split()
    key = hashlib.sha256(repr((ptx, ptxas, options)).encode()).hexdigest()
    files, ptx_name, cubin_name = get_cache_manager(key), f"{kernel.name}.ptx", f"{kernel.name}.cubin"
    source = files.get_file(ptx_name) or files.put(ptx, ptx_name)
    if not (cubin := files.get_file(cubin_name)):
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, cubin_name)
            result = subprocess.run([ptxas.path, *options, source, "-o", output], capture_output=True, text=True)
            if result.returncode:
                raise PluginError(f"ptxas {ptxas.version} failed: {result.stderr.strip()}")
            cubin = files.put(output.read_bytes(), cubin_name)
    return CompiledKernel(kernel.src, {**kernel.metadata_group, ptx_name: source, cubin_name: cubin}, key)


def hazard_count(kernel: CompiledKernel) -> int:
    if _COMMIT not in kernel.asm["ptx"]:
        return 0
    return len(find_hazards(parse(listing(kernel.asm["cubin"]))))


def _faster_variants(ptx: str) -> Iterator[tuple[str, str, knobs.NvidiaTool]]:
    if ptxas := fixed_ptxas():
        yield "overlap its steps", ptx, ptxas
    else:
        _say(logging.INFO, "Hopper kernels wait after each step. To overlap them they need ptxas 13.3 (Triton 3.8).")
    yield "wait only after each step", wait_after_each_step(ptx), knobs.nvidia.ptxas


def without_race(kernel: CompiledKernel, load: Callable[[CompiledKernel], object] | None = None) -> CompiledKernel:
    """Return the fastest safe variant of an sm90 kernel. `load` raises RuntimeError if the driver refuses code."""
    if "ptx" not in kernel.asm:
        raise PluginError("Hopper kernels cannot be made safe without their PTX. Unset TRITON_STORE_BINARY_ONLY.")
    if "wgmma." not in kernel.asm["ptx"]:
        return kernel
    if _COMMIT not in kernel.asm["ptx"]:
        raise PluginError(f"this Triton wrote wgmma instructions for {kernel.name} in a form that is not known")
    fenced = with_proxy_fences(kernel.asm["ptx"])
    for purpose, ptx, ptxas in _faster_variants(fenced):
        try:
            variant = _assemble(kernel, ptx, ptxas)
            if hazard_count(variant):
                raise PluginError("its code overwrites registers that a wgmma still reads")
            if load:
                load(variant)
        except (PluginError, RuntimeError) as error:
            _say(logging.INFO, f"{kernel.name} cannot {purpose} with ptxas {ptxas.version}: {error}")
        else:
            return variant

    variant = _assemble(kernel, wait_after_each_group(fenced), knobs.nvidia.ptxas)
    try:
        if hazard_count(variant):
            raise PluginError(f"even the waiting variant of {kernel.name} overwrites registers that a wgmma reads")
    except UnreadableCodeError as error:
        _say(logging.WARNING, f"Hopper's machine code could not be checked, so the waiting kernels run: {error}")
    return variant
