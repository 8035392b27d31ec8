import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.helpers.kernels.cases import SITU, each_backend, each_format
from vllm_kimi_plugin import api
from vllm_kimi_plugin.formats import MXFP8
from vllm_kimi_plugin.kernels.gemm import lookup

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "api.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]


def weight(*shape, number_format=api.MXFP4, dtype=torch.bfloat16):
    return api.random_weight(number_format, shape, dtype, torch.Generator().manual_seed(sum(shape)))


def tokens(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def python(script, **variables):
    return subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env={**os.environ, **variables}, capture_output=True, text=True
    )


def test_the_manuals_example_runs_without_vllm():
    assert EXAMPLE.count("\n") < 20
    result = python(f"import sys; sys.modules.update(vllm=None, filelock=None)\n{EXAMPLE}", TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) < 5e-3


def test_the_manual_has_every_name():
    assert [name for name in api.__all__ if name not in PAGE] == []


def test_importing_the_package_imports_no_library():
    script = "import sys; before = set(sys.modules); import vllm_kimi_plugin; print(*set(sys.modules) - before)"
    new = [name for name in python(script).stdout.split() if name.partition(".")[0] not in sys.stdlib_module_names]
    assert sorted(new) == ["vllm_kimi_plugin", "vllm_kimi_plugin.old_names"]


@each_format
@each_backend
@pytest.mark.parametrize("gpu_name", ["h100", "mi300x", "mi355x"])
def test_linear_is_near_the_dequantized_product(monkeypatch, gpu_name, backend, number_format):
    monkeypatch.setenv("VLLM_KIMI_DRY_RUN", gpu_name)
    stored, x = weight(40, 96, number_format=number_format), tokens(2, 3, 96)
    layer = api.Linear(stored, backend=backend)
    out = layer(x)
    assert api.relative_error(out, layer.reference(x, stored)) < 2e-3
    low, high = (0.01, 0.06) if backend == "w4a8" else (0, 0.005)
    assert low < api.relative_error(out, x.float() @ stored.dequantize().T) < high


def _in_groups(size, **changes):
    stored, generator = weight(40, 256, number_format=api.INT4), torch.Generator().manual_seed(0)
    scales = stored.scales[:, :: size // 32]
    zero_points = torch.randint(16, scales.shape, dtype=torch.uint8, generator=generator)
    return replace(stored, **{"scales": scales, "zero_points": zero_points, **changes})


@pytest.mark.parametrize("size", [32, 64, 128])
@pytest.mark.parametrize("changes", [{}, {"zero_points": None}], ids=["zero-points", "symmetric"])
def test_int4_takes_larger_groups_and_zero_points(size, changes):
    stored, x = _in_groups(size, **changes), tokens(3, 256, dtype=torch.float32)
    codes = torch.stack([stored.codes & 15, stored.codes >> 4], -1).view(40, -1, size).float()
    scales = weight(40, 256, number_format=api.INT4).scales[:, :: size // 32, None]
    values = ((codes - (8 if changes else stored.zero_points[..., None])) * scales).flatten(1)
    out = api.Linear(stored, backend="w4a16", dtype=torch.float32)(x)
    assert api.relative_error(out, x @ values.T * stored.row_scales) < 1e-5


def test_adaptive_is_exact_below_the_batch_that_it_names():
    stored = weight(40, 96)
    layer = api.Linear(stored, backend="adaptive")
    for count, low, high in ((layer.fp8_from_tokens - 1, 0, 0.005), (layer.fp8_from_tokens, 0.01, 0.06)):
        x = tokens(1, count, 96)
        assert api.relative_error(layer(x), layer.reference(x, stored)) < 2e-3
        assert low < api.relative_error(layer(x), x.float() @ stored.dequantize().T) < high
    assert [api.Linear(stored, backend=one).fp8_from_tokens for one in ("w4a8", "w4a16")] == [1, None]
    assert api.Linear(stored, backend="adaptive", batch_invariant=True).fp8_from_tokens is None


def test_adaptive_stays_exact_where_fp8_would_distort_a_group():
    w13, w2 = weight(2, 128, 96, number_format=api.INT4), weight(2, 96, 64, number_format=api.INT4)
    assert api.MoE(w13, w2, 1, backend="adaptive").fp8_from_tokens == 65
    w2.scales[1, 3, 0] *= 2.0**-16
    layer, x = api.MoE(w13, w2, 1, backend="adaptive", dtype=torch.float32), tokens(65, 96, dtype=torch.float32)
    routes = torch.ones(65, 1), torch.ones(65, 1, dtype=torch.int32)
    expected = api.MoE(w13, w2, 1, backend="w4a16", dtype=torch.float32)(x, *routes)
    assert (layer.fp8_from_tokens, torch.equal(layer(x, *routes), expected)) == (None, True)


def test_moe_equals_the_sum_of_its_experts():
    w13, w2, x = weight(3, 128, 96), weight(3, 96, 64), tokens(96, 2, dtype=torch.float32).T
    weights, ids = torch.tensor([[0.7, 0.4], [0.3, 0.6]]).T, torch.tensor([[2, 1], [0, -1]]).T
    layer = api.MoE(w13, w2, 2, backend="w4a16", dtype=torch.float32)

    def expert(index, row):
        gate, up = (w13[index].dequantize() @ row).chunk(2)
        return w2[index].dequantize() @ (torch.nn.functional.silu(gate) * up)

    expected = torch.stack([0.7 * expert(2, x[0]) + 0.3 * expert(0, x[0]), 0.4 * expert(1, x[1])])
    assert api.relative_error(layer(x, weights, ids), expected) < 1e-5
    assert api.relative_error(layer.reference(x, w13, w2, weights, ids), expected) < 1e-5
    assert layer(x[:0], weights[:0], ids[:0]).shape == (0, 96)


def test_a_batch_invariant_moe_with_another_activation():
    w13, w2, x = weight(2, 64, 64), weight(2, 64, 32), 8 * tokens(20, 64)
    routes = tokens(20, 2).float().topk(1)
    layer = api.MoE(w13, w2, 1, activation=SITU, batch_invariant=True)
    out = layer(x, *routes)
    assert torch.equal(layer(x[:1], *(part[:1] for part in routes)), out[:1])
    assert api.relative_error(out, layer.reference(x, w13, w2, *routes)) < 5e-3
    assert api.relative_error(out, api.MoE(w13, w2, 1).reference(x, w13, w2, *routes)) > 0.1


def test_check_finds_a_wrong_kernel(monkeypatch):
    layer, permute = api.Linear(weight(32, 64), batch_invariant=True), lookup.permute
    assert layer.check() < 0.01
    monkeypatch.setattr(lookup, "permute", lambda low, high, selectors, *rest: permute(low, high, selectors ^ 1, *rest))
    with pytest.raises(api.MismatchError):
        layer.check()


def _moe(top_k=1):
    return api.MoE(weight(2, 64, 64), weight(2, 64, 32), top_k)


def _with(part, dtype, number_format):
    stored = weight(32, 64, number_format=number_format)
    return replace(stored, **{part: getattr(stored, part).view(dtype)})


MISUSES = {
    "scales must be torch.float8_e4m3fn": lambda: api.Linear(_with("scales", torch.uint8, api.NVFP4)),
    "codes must be torch.uint8": lambda: api.Linear(_with("codes", torch.int8, api.INT4)),
    "zero_points must be torch.uint8": lambda: api.Linear(_in_groups(64, zero_points=torch.zeros(40, 4))),
    "zero_points must be from 0 to 15": lambda: api.Linear(_in_groups(64, zero_points=torch.full((40, 4), 16).byte())),
    "the shape of zero_points must be (40, 4)": lambda: _in_groups(64, zero_points=torch.zeros(40, 2).byte()),
    "the shape of zero_points must be None": lambda: replace(weight(32, 64), zero_points=torch.zeros(32, 2).byte()),
    "but scales has shape (40, 1)": lambda: _in_groups(256),
    "scales must be a tensor": lambda: _in_groups(64, scales=1.0),
    "weight must be a QuantizedWeight": lambda: api.Linear(torch.ones(32, 64)),
    "weight is mxfp8": lambda: api.Linear(replace(weight(32, 64), format=MXFP8, scales=torch.ones(32, 1))),
    "must have 2 dimensions": lambda: api.Linear(weight(1, 32, 64)),
    "the limit is 65536": lambda: api.Linear(weight(1, 2**16 + 32)),
    "backend must be w4a8 or w4a16": lambda: api.Linear(weight(32, 64), backend="stock"),
    "dtype must be": lambda: api.Linear(weight(32, 64), dtype=torch.float64),
    # Both widths are padded to 128.
    "x must be [..., 64]": lambda: api.Linear(weight(32, 64))(tokens(1, 96)),
    "and is [1, 64], torch.float16": lambda: api.Linear(weight(32, 64))(tokens(1, 64).half()),
    "does not follow w13": lambda: api.MoE(weight(2, 64, 64), weight(2, 64, 64), 1),
    "w2 is int4": lambda: api.MoE(weight(2, 64, 64), weight(2, 64, 32, number_format=api.INT4), 1),
    "top_k must be": lambda: _moe(3),
    "must be integers": lambda: _moe()(tokens(1, 64), *reversed(tokens(1, 2).topk(1))),
    "must be [1, 1]": lambda: _moe()(tokens(1, 64), *tokens(1, 2).topk(2)),
}


@pytest.mark.parametrize("cause", MISUSES)
def test_a_misuse_is_named(cause):
    with pytest.raises(api.PluginError, match=re.escape(cause)):
        MISUSES[cause]()


def test_the_cpu_needs_the_interpreter():
    assert "need TRITON_INTERPRET=1" in python(EXAMPLE, TRITON_INTERPRET="0").stderr
