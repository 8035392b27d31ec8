"""What has to hold in every cell. Each function yields faults, in words."""

import contextlib
import io
import json
import os
import re
import shlex
from unittest import mock

from tests.helpers.engine.engines import parse_choices
from tests.helpers.rehearsal.cells import family_of
from tests.helpers.rehearsal.stage import rehearse
from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.main import main
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.planner import sources
from vllm_kimi_plugin.tools.rehearsal.fixes import UNSURE

# Without AITER, gfx942's sparse indexer builds, and raises in its first batch.
_DIES_LATER = re.compile(r"on gfx942\. ROCM\w+SPARSE\w*: it needs AITER")
_UNKNOWN_TO_PLAN = "plan would only rehearse it"
_KINDS = {"MoE experts": "moe", "linear layers": "linear"}
# By a part of the class's name. The first match counts. The plugin has its own way to tell, which this checks.
_KERNELS = [
    ("plugin", "plugin"), ("KimiMoE", "plugin"), ("KimiLinear", "plugin"), ("Emulation", "emulation"),
    ("Humming", "humming"), ("Marlin", "marlin"), ("Flydsl", "flydsl"), ("AiterInt4", "flydsl"), ("Aiter", "aiter"),
    ("QuarkW4A8", "aiter"), ("DeepG", "deep-gemm"), ("FlashInfer", "flashinfer"), ("Cutlass", "cutlass"),
    ("Triton", "triton"), ("DotScaled", "triton"), ("Torch", "torch"), ("Machete", "machete"),
    ("AutoAWQLinear", "triton"), ("MoeWNA16", "triton"), ("AutoGPTQLinear", "emulation"),
]  # fmt: skip
_PLAN_LAYOUTS = {
    "tp8": ["--gpus=8", "--tensor-parallel-size=8"],
    "tp8-ep": ["--gpus=8", "--tensor-parallel-size=8", "--enable-expert-parallel"],
    "tp8-pp2": ["--gpus=16", "--tensor-parallel-size=8"],
}
_PLAN_FLAGS = {"none": [], "invariant": [], "strict": [], "fp8-kv": ["--kv-cache-dtype=fp8"]}


def kernel_named(class_name):
    return next((kernel for part, kernel in _KERNELS if part in class_name), class_name)


def logged(report):
    return parse_choices("\n".join(report.log))


def built_kernels(report, kind):
    layers = [one for one in report.layers if one["kind"] == _KINDS[kind] and one["kernel"] != "unquantized"]
    quantized = [one for one in layers if not one["class"].startswith(("Unquantized", "Dequant"))]
    return {(one["backend"], kernel_named(one["kernel"])) for one in quantized}


def _attention(report):
    return sorted({layer["kernel"] for layer in report.layers if layer["kind"] == "attention"})


def _kernels(choices, kind):
    # Humming's activations are settled only as its weights are converted.
    return {(one["backend"], one["kernel"].removesuffix("-fp8")) for one in choices if one["kind"] == kind}


def start_faults(report, arguments, variables):
    """What starts without the plugin starts with it, unless it is told to use a backend that it cannot."""
    if report.starts:
        return
    if report.fix == UNSURE:
        yield f"the rehearsal cannot follow vLLM: {report.error}"
    backend = variables.get(settings.BACKEND, "auto")
    is_refusal = backend not in ("auto", "stock") and report.error.startswith("PluginError") and backend in report.error
    if (
        not is_refusal
        and not _DIES_LATER.search(report.error)
        and rehearse(report.gpu, *arguments, **variables, VLLM_PLUGINS="").starts
    ):
        yield f"it starts only without the plugin: {report.error}"


def log_faults(report):
    """The log names the kernels that were built, and no others."""
    yield from (line for line in report.log if "stepping aside" in line.lower())
    for backend in re.findall(r"attention: backend=(\w+)", "\n".join(report.log)):
        if backend not in _attention(report):
            yield f"attention: logged {backend}, built {_attention(report)}"
    for size in re.findall(r"attention: .*block_size=(\d+)", "\n".join(report.log)):
        if int(size) != report.block_size:
            yield f"attention: logged blocks of {size}, built {report.block_size}"
    for kind in _KINDS:
        said, built = _kernels(logged(report), kind), built_kernels(report, kind)
        # Of a format that the plugin leaves alone it says nothing.
        unsaid = {(backend, kernel) for backend, kernel in built - said if backend != "stock"}
        if said - built or unsaid:
            yield f"{kind}: logged {sorted(said)}, built {sorted(built)}"


def _plan(arguments, variables):
    output = io.StringIO()
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(sources, "rehearsals", side_effect=PluginError(_UNKNOWN_TO_PLAN)),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        status = main(["plan", "--json", *arguments])
    return output.getvalue().strip() if status else json.loads(output.getvalue())


def can_plan(cell):
    return cell.layout in _PLAN_LAYOUTS and cell.flags in _PLAN_FLAGS


def plan_faults(cell, report, model, variables):
    """`plan` predicts the kernels, the attention backend and the variables."""
    plan = _plan([model, f"--gpu={cell.gpu}", *_PLAN_LAYOUTS[cell.layout], *_PLAN_FLAGS[cell.flags]], variables)
    if isinstance(plan, str):
        dies_later = _DIES_LATER.search(plan) and _DIES_LATER.search("".join(report.warnings))
        if report.starts and not dies_later and (family_of(cell.model) or _UNKNOWN_TO_PLAN not in plan):
            yield f"it starts, but plan says: {plan}"
        return
    if not report.starts:
        return
    keys = ("kind", "format", "backend", "kernel")
    planned, built = ({tuple(one[key] for key in keys) for one in side} for side in (plan["layers"], logged(report)))
    if not built:  # The plugin leaves this format alone.
        planned = {(kind, *kernel) for kind in _KINDS for kernel in _kernels(plan["layers"], kind)}
        built = {(kind, *kernel) for kind in _KINDS for kernel in built_kernels(report, kind)}
    if planned != built:
        yield f"plan has {sorted(planned - built)} where the engine has {sorted(built - planned)}"
    if plan["attention_backend"] not in ("stock", *_attention(report)):
        yield f"plan has {plan['attention_backend']} where the engine has {_attention(report)}"
    if {name: str(value) for name, value in plan["attention"]["sets"].items()} != report.environment:
        yield f"plan sets {plan['attention']['sets']} where the engine sets {report.environment}"


def run_cell(cell, folder):
    """Its report, and its faults with the command that shows them."""
    arguments, variables = cell.command(folder)
    report = rehearse(cell.gpu, *arguments, **variables)
    faults = [*start_faults(report, arguments, variables), *(log_faults(report) if report.starts else ())]
    if can_plan(cell):
        faults += plan_faults(cell, report, arguments[0], variables)
    words = [*map("=".join, variables.items()), "vllm-kimi", "rehearse", "--gpu", cell.gpu, "--", *arguments]
    return report, [f"{cell}: {fault[:400]}\n    {shlex.join(words)}" for fault in faults]
