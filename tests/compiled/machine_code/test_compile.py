"""Every kernel compiles for every architecture. `test_static.py` covers the w4a8 GEMMs' configs."""

import re
from pathlib import Path

import pytest
import triton
from triton.backends.compiler import GPUTarget

from tests.helpers.kernels.compiling import compile_variants, specializations
from vllm_kimi_plugin import kernels
from vllm_kimi_plugin.formats import NVFP4
from vllm_kimi_plugin.hardware import NAMED_GPUS, SM90
from vllm_kimi_plugin.kernels.config import TOKEN_BUCKETS, Tile
from vllm_kimi_plugin.kernels.launch.offline import linear_launches, specialize
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.shapes import LinearShape

SOURCE = "".join(path.read_text() for path in Path(kernels.__file__).parent.rglob("*.py"))


@pytest.mark.parametrize("name", ["mi300x", *(pytest.param(one, marks=pytest.mark.slow) for one in ("mi355x", "h100"))])
def test_every_kernel_compiles(name):
    """By default, tests/compiled/ptx/test_layers.py compiles and runs every kernel for Hopper."""
    results = compile_variants(name)
    assert {kernel for kernel, *_ in results} == set(re.findall(r"^def (_\w+_kernel)\(", SOURCE, re.MULTILINE))
    assert max(shared for _, _, shared, _ in results) <= NAMED_GPUS[name].arch.shared_memory_bytes
    assert {layout.rpartition("/")[2] for _, layout, _, permutes in results if permutes} == {"fast"}


@pytest.mark.parametrize("portable", [False, True])
def test_only_hoppers_fast_variant_has_the_byte_permute(portable):
    layout = Layout(NVFP4, "w4a8", SM90, portable)
    source, options = specialize(linear_launches(LinearShape(128, 128), layout, Tile(16, 128, 4, 2), 1)[-1], SM90)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    assert ("prmt.b32" in compiled.asm["ttir"]) != portable


@pytest.mark.parametrize("name", ["h100", "mi300x"])
def test_no_token_count_needs_a_kernel_that_its_bucket_does_not(name):
    others = [3, 7, 15, 17, 48, 100, 255, 257, 683, 1000, 5000, 16383]
    of_buckets, of_others = specializations(name, [TOKEN_BUCKETS, others])
    assert of_others <= of_buckets
