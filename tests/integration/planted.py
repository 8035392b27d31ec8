"""Rehearsals with a change made first. Each runs in a fork of its own, so nothing has to be put back."""

from tests.matrix import stage


def _plant_then_rehearse(gpu, plant, arguments):
    plant()
    return stage._rehearse(gpu, arguments)


def rehearse_with(plant, gpu, *arguments, **variables):
    return stage.on_stage(gpu, _plant_then_rehearse, gpu, plant, list(map(str, arguments)), **variables)


def experts(report):
    """The backends and classes that were built for them."""
    assert report.starts, report.traceback
    return {(layer["backend"], layer["kernel"]) for layer in report.layers if layer["kind"] == "moe"}


def said(report, text):
    return [line for line in report.log if text in line]
