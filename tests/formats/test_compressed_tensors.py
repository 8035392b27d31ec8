import pytest
import torch

from vllm_kimi_plugin.formats.dialects.compressed_tensors import classify
from vllm_kimi_plugin.formats.dialects.dialect import FP8_BLOCK, Uncovered
from vllm_kimi_plugin.formats.dialects.read import read_weight
from vllm_kimi_plugin.tools.demo.quantize import compress, decompress, scheme_for


@pytest.mark.parametrize("name", ["int4", "mxfp4", "nvfp4", "nvfp4-w4a4"])
def test_reads_what_the_library_packed(name):
    scheme = scheme_for(name)
    original = torch.randn(24, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    tensors, dialect = compress(original, scheme), classify(scheme.model_dump(mode="json"))

    weight = read_weight(dialect, tensors, [24]).dequantize()

    torch.testing.assert_close(weight, decompress(tensors, scheme), rtol=1e-6, atol=0)
    assert (weight - original).norm() < 0.15 * original.norm()
    assert dialect.weight_only == (name != "nvfp4-w4a4")
    assert set(dialect.needed) <= set(tensors) <= {*dialect.needed, *dialect.unused}


@pytest.mark.parametrize(("field", "value"), [("group_size", 48), ("actorder", "group"), ("strategy", "channel")])
def test_other_variants_name_their_field(field, value):
    scheme = scheme_for("int4").model_dump(mode="json")
    scheme["weights"][field] = value
    found = classify(scheme)
    assert isinstance(found, Uncovered)
    assert found.four_bit
    assert field in found.reason


def test_8_bit_weights_are_not_ours():
    assert classify({"weights": {"type": "float", "num_bits": 8, "strategy": "block"}}) == FP8_BLOCK
