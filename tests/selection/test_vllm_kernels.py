"""The table of vLLM's kernel classes, against vLLM's source."""

import re
from importlib.util import find_spec
from pathlib import Path

from vllm_kimi_plugin.integration.patches.versions import kernel_of_class
from vllm_kimi_plugin.selection.vllm_kernels import KERNEL_OF_CLASS, VllmKernel, is_same_library
from vllm_kimi_plugin.settings import STOCK_NVFP4_KERNELS

VLLM = Path(find_spec("vllm").origin).parent
LIBRARIES = "Aiter|Conch|Cutlass|DeepG|Emulation|FlashInfer|Flydsl|Humming|Machete|Marlin|Torch|Triton"


def classes(*folders):
    paths = (path for folder in folders for path in (VLLM / folder).rglob("*.py"))
    return {name for path in paths for name in re.findall(r"^class (\w+)", path.read_text(), re.MULTILINE)}


def test_each_class_is_one_of_vllms():
    assert KERNEL_OF_CLASS.keys() - classes("model_executor/layers", "model_executor/kernels", "models") == set()


def test_no_kernel_of_these_libraries_is_missing():
    """Base classes, and kernels for INT8 or unquantized weights, never serve a layer that the selector sees."""
    found = classes("model_executor/layers/fused_moe", "model_executor/kernels/linear")
    kernels = {name for name in found if re.search(LIBRARIES, name) and re.search("Experts|Kernel$", name)}
    assert len(kernels) > 50
    assert {name for name in kernels if not re.search("Base|Int8|Unquantized", name)} - KERNEL_OF_CLASS.keys() == set()


def test_variants():
    assert set(STOCK_NVFP4_KERNELS) <= set(VllmKernel)
    assert is_same_library("humming-fp8", "humming")
    assert is_same_library("flashinfer", "flashinfer-cudnn")
    assert not is_same_library("flashinfer-cutlass", "cutlass")


def test_the_classes_of_later_releases():
    renamed = "TritonFp8BlockLinearKernel", "AiterPerTokenFp8LinearKernel", "HummingExperts", "Novel"
    assert [kernel_of_class(name) for name in renamed] == ["triton", "aiter", "humming", "Novel"]
    assert all(kernel_of_class(name) == kernel for name, kernel in KERNEL_OF_CLASS.items())
