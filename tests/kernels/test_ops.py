"""The custom ops, as graphs and torch.compile see them."""

import torch

from tests.helpers.kernels.cases import MoECase
from vllm_kimi_plugin.formats import NVFP4
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels import config
from vllm_kimi_plugin.kernels.layout import Layout
from vllm_kimi_plugin.kernels.linear import LinearKernel
from vllm_kimi_plugin.kernels.moe.layer import MoEKernel
from vllm_kimi_plugin.kernels.pack import pack
from vllm_kimi_plugin.kernels.reference import relative_error
from vllm_kimi_plugin.kernels.shapes import LinearShape, MoEShape
from vllm_kimi_plugin.tuning.defaults import default_schedule

GPU = NAMED_GPUS["h100"]
LAYOUT = Layout(NVFP4, "w4a8", GPU.arch)
SHAPE = MoEShape(2, 1, 128, 128)
MOE = MoEKernel(LAYOUT, SHAPE.activation, default_schedule(GPU, LAYOUT, torch.bfloat16, SHAPE))
LINEAR = LinearKernel(LAYOUT, 128, default_schedule(GPU, LAYOUT, torch.bfloat16, LinearShape(128, 128)))


def test_schemas_and_fake_implementations():
    case = MoECase.random(LAYOUT, SHAPE, 2, "cpu")
    w13, w2 = case.packed()
    checks = ("test_schema", "test_faketensor")
    arguments = (torch.empty_like(case.x), case.x, list(w13), list(w2), case.weights, case.ids, None, MOE.key)
    assert set(torch.library.opcheck(torch.ops.vllm_kimi.moe, arguments, test_utils=checks).values()) == {"SUCCESS"}
    arguments = (case.x, *pack(case.w2[:1], LAYOUT), LINEAR.key)
    assert set(torch.library.opcheck(torch.ops.vllm_kimi.linear, arguments, test_utils=checks).values()) == {"SUCCESS"}


def test_one_graph_serves_every_token_count():
    case = MoECase.random(LAYOUT, SHAPE, 17, "cpu")
    packed, dense = case.packed(), pack(case.w2[:1], LAYOUT)

    def layer(x, weights, ids):
        out = torch.empty_like(x)
        MOE(out, x, *packed, weights, ids)
        return LINEAR(out, dense)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in ((3, "default"), (17, "fail_on_recompile")):
        inputs = [tensor[:tokens].clone() for tensor in (case.x, case.weights, case.ids)]
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(*inputs), layer(*inputs))


def test_batches_past_the_last_bucket_run_in_pieces(monkeypatch):
    monkeypatch.setattr(config, "TOKEN_BUCKETS", (1, 2, 4))
    case = MoECase.random(LAYOUT, SHAPE, 9, "cpu")
    out = torch.full_like(case.x, torch.nan)
    MOE(out, case.x, *case.packed(), case.weights, case.ids)
    assert relative_error(out, case.expected()) < 4e-3


def test_no_tokens():
    case = MoECase.random(LAYOUT, SHAPE, 1, "cpu")
    assert LINEAR(case.x[:0], pack(case.w2[:1], LAYOUT)).shape == (0, 128)
