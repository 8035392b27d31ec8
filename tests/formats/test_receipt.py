import logging

import pytest
import torch

from tests.helpers.kernels.cases import each_format
from tests.helpers.weights import set_scales
from vllm_kimi_plugin.formats import INT4, MXFP4
from vllm_kimi_plugin.formats.block_fp8 import to_block_fp8
from vllm_kimi_plugin.formats.random import random_weight
from vllm_kimi_plugin.formats.receipt import Receipt
from vllm_kimi_plugin.integration import decisions
from vllm_kimi_plugin.kernels.reference import Reference


def weight_with_small_groups(number_format, binades):
    """Groups 1 and 2 of each of 6 rows are that far below the others."""
    weight = random_weight(number_format, (2, 3, 128), torch.bfloat16, torch.Generator().manual_seed(0))
    weight.row_scales.fill_(1)
    set_scales(weight, slice(None), 8)
    set_scales(weight, slice(1, 3), 8 - binades)
    return weight


@each_format
@pytest.mark.parametrize(("binades", "lost"), [(10, 0), (15, 12), (17, 12)])
def test_groups_far_below_their_row_are_counted(number_format, binades, lost):
    weight = weight_with_small_groups(number_format, binades)
    converted = Reference(fp8=True).round_weight(weight, torch.bfloat16)
    receipt = Receipt.compare(converted, weight.dequantize(), number_format.group_size)
    assert (receipt.lost_groups, (receipt + receipt).lost_groups) == (lost, 2 * lost)
    assert f"{receipt.relative_error:.2%}" == "0.00%"
    assert bool(Reference(fp8=True).receipt(weight, torch.bfloat16).lost_groups) == bool(lost)
    assert Reference().receipt(weight, torch.bfloat16).exact


@pytest.mark.parametrize("number_format", [MXFP4, INT4], ids=str)
@pytest.mark.parametrize(("binades", "lost"), [(14, 0), (19, 12), (110, 12)])
def test_groups_far_below_their_block_are_counted(number_format, binades, lost):
    assert to_block_fp8(weight_with_small_groups(number_format, binades))[1].lost_groups == lost


@each_format
def test_rounding_and_zero_groups_are_no_loss(number_format):
    weight = random_weight(number_format, (1, 64, 512), torch.bfloat16, torch.Generator().manual_seed(0))
    weight.codes[:, ::2, :32] = 0x11 * number_format.values.index(0.0)
    assert Reference(fp8=True).receipt(weight, torch.bfloat16).lost_groups == to_block_fp8(weight)[1].lost_groups == 0


def test_a_last_group_may_be_short():
    assert Receipt.compare(torch.zeros(2, 20), torch.ones(2, 20)).lost_groups == 4


@pytest.mark.parametrize(
    ("number_format", "backend", "way_out"),
    [
        ("nvfp4", "w4a8", "w4a16"),
        ("int4", "w4a8", "stock"),
        ("mxfp4", "adaptive", "stock"),
        ("mxfp8", "fp8-compute", "stock"),
    ],
)
def test_the_warning_names_the_layer_and_the_way_out(caplog, monkeypatch, number_format, backend, way_out):
    monkeypatch.setattr(decisions, "logger", logging.getLogger(__name__))  # vLLM's does not reach caplog.
    decisions.warn_of_lost_groups("MoE experts", number_format, backend, {"layers.0": 0})
    decisions.warn_of_lost_groups("MoE experts", number_format, backend, {"layers.0": 2, "layers.1": 5, "layers.2": 0})
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "lost 7 groups of weights, 5 of them in layers.1" in record.message
    assert f"VLLM_KIMI_BACKEND={way_out} " in record.message
