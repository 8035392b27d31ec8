import random

import pytest
import torch

from tests.helpers.weights import spread_weight
from vllm_kimi_plugin.formats import FORMATS, MXFP4
from vllm_kimi_plugin.formats.block_fp8 import to_block_fp8
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.kernels.reference import relative_error


@pytest.mark.parametrize("seed", range(9))
def test_random_shapes(monkeypatch, seed):
    pick = random.Random(seed)
    monkeypatch.setattr("vllm_kimi_plugin.formats.weight.CHUNK_WEIGHTS", pick.choice([1, 2**17, 2**25]))
    number_format = [*FORMATS.values()][seed % 3]
    shape = pick.randint(1, 5), pick.randint(1, 400), number_format.group_size * pick.randint(1, 20)
    weight = random_weight(number_format, shape, torch.bfloat16, torch.Generator().manual_seed(seed))

    converted, receipt = to_block_fp8(weight)

    values = converted.dequantize()
    inside = values[:, : shape[1], : shape[2]]
    assert values.count_nonzero() == inside.count_nonzero()
    assert values.shape[1] % 128 == values.shape[2] % 128 == 0
    assert (converted.scales.frexp().mantissa == 0.5).all()
    assert receipt.values == inside.numel()
    assert receipt.relative_error == pytest.approx(relative_error(inside, weight.dequantize()), rel=1e-4)
    assert 0.01 < receipt.relative_error < 0.035


@pytest.mark.parametrize(("spread", "exact"), [(14, True), (24, False)])
def test_mxfp4_is_exact_where_its_spread_allows(spread, exact):
    weight = spread_weight(MXFP4, 0, seed=0)[None]
    weight.row_scales.fill_(1)
    weight.scales.copy_(
        torch.randint(100 - spread, 101, weight.scales.shape, generator=torch.Generator().manual_seed(0))
    )
    converted, receipt = to_block_fp8(weight)
    before, after = weight.dequantize(), converted.dequantize()[:, : weight.rows]
    assert torch.equal(before, after) == receipt.exact == exact
    assert receipt.underflows == ((before != 0) & (after == 0)).sum()
