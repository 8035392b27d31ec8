"""Which ptxas assembles Hopper's GEMMs, and so which variant of them runs. Needs no torch and no CUDA context."""

import ctypes
import os
import shutil

from triton import knobs

_FIXED_PTXAS = (13, 3)


def version_of(ptxas: knobs.NvidiaTool) -> tuple[int, ...]:
    return tuple(map(int, ptxas.version.split(".")))


def _paths(name: str) -> list[str]:
    """Triton's own copy of a tool, and then the one that its variable names. Older Tritons lack some tools."""
    knob = vars(type(knobs.nvidia)).get(name)
    return [] if knob is None else [knob.default_path, *filter(None, [os.environ.get(knob.key)])]


def fixed_ptxas() -> knobs.NvidiaTool | None:
    """Return the first assembler that is free of the race in `wgmma_hazards`.

    Importing FlashInfer points TRITON_PTXAS_BLACKWELL_PATH at the ptxas on the PATH. Both Triton's own and that one are
    looked at in any case, so that the import changes nothing.
    """
    paths = [knobs.nvidia.ptxas.path, *_paths("ptxas_blackwell"), shutil.which("ptxas")]
    found = (knobs.NvidiaTool.from_path(path) for path in paths if path)
    return next((ptxas for ptxas in found if ptxas and version_of(ptxas) >= _FIXED_PTXAS), None)


def _driver_loads(ptxas: knobs.NvidiaTool) -> bool:
    """A driver refuses the code of a newer major version of CUDA. A machine without a driver plans for a new one."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return True
    return version.value // 1000 >= version_of(ptxas)[0]


def hopper_variant() -> str:
    """Name the machine code that `assembly.without_race` aims at in this process. Profiles record the name.

    A single kernel may still get a slower variant, because of its listing. Under the same name it always does.
    """
    if not any(map(knobs.NvidiaTool.from_path, _paths("cuobjdump"))):
        return f"waiting after each group, ptxas {knobs.nvidia.ptxas.version}"
    if (ptxas := fixed_ptxas()) and _driver_loads(ptxas):
        return f"overlapping, ptxas {ptxas.version}"
    return f"waiting after each step, ptxas {knobs.nvidia.ptxas.version}"
