"""Rehearsals with a change made first. Each runs in a fork of its own, so nothing has to be put back."""

import builtins

from tests.helpers.rehearsal import stage
from vllm_kimi_plugin.tools.rehearsal.process import rehearse_in_fork


def _plant_then_rehearse(gpu, plant, arguments):
    plant()
    return rehearse_in_fork(gpu, arguments)


def rehearse_with(plant, gpu, *arguments, **variables):
    return stage.on_stage(gpu, _plant_then_rehearse, gpu, plant, list(map(str, arguments)), **variables)


def experts(report):
    """The backends and classes that were built for them."""
    assert report.starts, report.traceback
    return {(layer["backend"], layer["kernel"]) for layer in report.layers if layer["kind"] == "moe"}


def said(report, text):
    return [line for line in report.log if text in line]


def break_flydsl(error_name):
    from vllm.model_executor.layers.fused_moe.oracle import int_wna16
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w4a16_flydsl as flydsl,
    )

    def refuse(*_arguments, **_named):
        raise getattr(builtins, error_name)("planted")

    # On gfx942 and on gfx950.
    select = int_wna16.select_wna16_moe_backend
    int_wna16.select_wna16_moe_backend = lambda config, *arguments, **named: (
        refuse if config.moe_backend == "aiter" else select
    )(config, *arguments, **named)
    flydsl.CompressedTensorsW4A16FlydslMoEMethod.create_weights = refuse


def new_abstract_method():
    from vllm_kimi_plugin.integration.methods.experts import KimiExperts

    KimiExperts.__abstractmethods__ = frozenset({"warm_up"})
