"""GPU facts, keyed by architecture and unit count."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """What the kernels must know about an instruction set."""

    name: str
    is_amd: bool
    fnuz: bool
    """FP8 is E4M3FNUZ (bias 8, 0x80 is NaN) and not OCP E4M3."""
    shared_memory_bytes: int
    """The most that one program may use."""

    @property
    def warp_size(self) -> int:
        return 64 if self.is_amd else 32


SM90 = Architecture("sm90", is_amd=False, fnuz=False, shared_memory_bytes=227 * 1024)
GFX942 = Architecture("gfx942", is_amd=True, fnuz=True, shared_memory_bytes=64 * 1024)
GFX950 = Architecture("gfx950", is_amd=True, fnuz=False, shared_memory_bytes=160 * 1024)
ARCHITECTURES = {arch.name: arch for arch in (SM90, GFX942, GFX950)}


@dataclass(frozen=True)
class Gpu:
    arch: Architecture
    units: int
    """Streaming multiprocessors or compute units."""


NAMED_GPUS = {
    "h100": Gpu(SM90, 132),
    "h200": Gpu(SM90, 132),
    "h20": Gpu(SM90, 78),
    "mi300x": Gpu(GFX942, 304),
    "mi325x": Gpu(GFX942, 304),
    "mi355x": Gpu(GFX950, 256),
    "mi350x": Gpu(GFX950, 256),
}


def detect_gpu() -> Gpu | None:
    """Return the current device if the kernels cover it. Initializes the GPU runtime."""
    import torch

    if not torch.cuda.is_available():
        return None
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    # ROCm appends feature flags, as in "gfx942:sramecc+:xnack-".
    name = device.gcnArchName.split(":")[0] if torch.version.hip else f"sm{device.major}{device.minor}"
    arch = ARCHITECTURES.get(name)
    return Gpu(arch, device.multi_processor_count) if arch else None


def usual_gpu(arch: Architecture) -> Gpu:
    """Return the commonest GPU of an architecture, for where the device cannot be asked for its units."""
    return next(gpu for gpu in NAMED_GPUS.values() if gpu.arch == arch)
