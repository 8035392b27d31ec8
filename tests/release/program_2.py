"""A user's program for commit c17994a. It may use nothing newer, and its results there are in results.json."""

import torch
from vllm_kimi_plugin.cli.planning import find_machine, make_planner
from vllm_kimi_plugin.kernels.plan import Plan, plan_for
from vllm_kimi_plugin.kernels.trial import random_tokens
from vllm_kimi_plugin.selection.command import serve_command
from vllm_kimi_plugin.selection.layouts import legal_layouts
from vllm_kimi_plugin.selection.plan import Serving
from vllm_kimi_plugin.selection.search import Search, Wanted

from vllm_kimi_plugin import api
from vllm_kimi_plugin.kernels.launch import record_launches
from vllm_kimi_plugin.kernels.selfcheck import MismatchError
from vllm_kimi_plugin.models.files import read_config


def layers():
    generator = torch.Generator().manual_seed(0)
    w13, w2 = (api.random_weight(api.MXFP4, (2, rows, 128), torch.float32, generator) for rows in (256, 128))
    x = random_tokens(3, 128, generator)
    weights, ids = torch.rand(3, 2, generator=generator).topk(2)
    moe = api.MoE(w13, w2, top_k=2, backend="w4a16", dtype=torch.float32)
    linear = api.Linear(w2[0], dtype=torch.float32)
    with record_launches() as launches:
        linear(x)
    return {
        "outputs": [out[:, 0].tolist() for out in (moe(x, weights, ids), linear(x))],
        "recorded": [launches[-1].kernel.__name__, plan_for.__wrapped__ is Plan, issubclass(MismatchError, Exception)],
    }


def planning(config_path):
    planner = make_planner(read_config(config_path), find_machine("h200"))
    search, model = Search(planner, Serving(max_model_len=32768), Wanted(expert=True)), planner.sizer.model
    fits = [planner.best(8), planner.best(16, 4, True), planner.smallest(), search.best(16), search.smallest()]
    return {
        "layouts": [[str(layout) for layout in legal_layouts(model, gpus)] for gpus in (1, 6, 16)],
        "fits": [[str(fit.parallelism), fit.fits] for fit in fits],
        "command": serve_command("MODEL", model, fits[0], [], {}),
    }
