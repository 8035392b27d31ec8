"""A name that vLLM loses costs the plugin the feature that needs it, and no more."""

import ast
import logging
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
from pydantic import BaseModel

from tests.helpers.packaging import PACKAGE, SOURCE_FILES
from tests.helpers.rehearsal.planted import experts, rehearse_with, said
from tests.helpers.rehearsal.renamed import rename
from tests.helpers.rehearsal.stage import on_stage
from vllm_kimi_plugin.integration.patches import probes
from vllm_kimi_plugin.integration.patches.names import NAMES, ONLY_WHERE
from vllm_kimi_plugin.selection.features import SERVING, Feature

FEATURES_OF = {}
for feature, modules in NAMES.items():
    for module, text in modules.items():
        for name in re.sub(r"\([^)]*\)", "", text).split():
            FEATURES_OF.setdefault((module, name), []).append(feature)

# A deployment that needs the feature, and the backend of its experts without it.
OURS, STOCK = {"adaptive"}, {"stock"}
USUAL = "mi300x", "k2-int4", OURS
DEPLOYMENTS = {
    Feature.PLUGIN: ("mi300x", "k2-int4", STOCK),
    Feature.EXPERTS: ("mi300x", "k2-int4", STOCK),
    Feature.LINEAR: ("mi300x", "k2-nvfp4", OURS),
    Feature.FP8_EXPERTS: ("h200", "k2-nvfp4", STOCK),
    Feature.FP8_LINEAR: ("h200", "k2-nvfp4", {"fp8-compute"}),
    Feature.HUMMING_FP8: ("h200", "k2-int4", STOCK),
    Feature.COMPRESSED_TENSORS: ("mi300x", "k2-int4", STOCK),
    Feature.MODELOPT: ("mi300x", "k2-nvfp4", STOCK),
    Feature.QUARK: ("mi300x", "k2-quark-mxfp4", STOCK),
    Feature.GPTQ: ("mi300x", "k2-gptq", STOCK),
    Feature.AWQ: ("mi300x", "k2-awq", STOCK),
    Feature.AUTO_ROUND: ("mi300x", "k2-auto-round", STOCK),
    Feature.KIMI_K3: ("mi300x", "k3-mxfp4", STOCK),
    Feature.DEEPSEEK_V4: ("mi300x", "v4-nvfp4", STOCK),
}


def _cases():
    """By default, each feature loses the last of its names that no earlier feature has."""
    names = {key: features[0] for key, features in FEATURES_OF.items() if features[0] in SERVING}
    names = {key: feature for key, feature in names.items() if ONLY_WHERE.get(key[0]) != "is_cpu"}
    usual = {feature: key for key, feature in names.items()}.values()
    return [pytest.param(*key, id=key[1], marks=[pytest.mark.slow] * (key not in usual)) for key in names]


def _rehearse_then_probe(gpu, module, name, folder):
    from vllm_kimi_plugin.tools.rehearsal.run import rehearse_here

    rename(module, name)
    report = rehearse_here(gpu, [str(folder), "-tp=8"], folder.parent)
    return report, set() if said(report, "stepping aside") else set(probes.gaps())


@pytest.mark.parametrize(("module", "name"), _cases())
def test_without_each_name(module, name, model):
    features = FEATURES_OF[module, name]
    gpu, checkpoint, expected = DEPLOYMENTS.get(features[0], USUAL)
    report, gaps = on_stage(gpu, _rehearse_then_probe, gpu, module, name, model(checkpoint))
    assert {backend for backend, _ in experts(report)} == expected
    is_named = any(part in line for line in report.warnings for part in name.split("."))
    assert is_named or features == [Feature.DCP_DRAFTS]
    assert bool(said(report, "stepping aside")) == (Feature.PLUGIN in features)
    if Feature.PLUGIN not in features:
        assert gaps == set(features) & set(SERVING)
    keeps_aiter = gpu != "h200" and not {Feature.PLUGIN, Feature.AITER} & set(features)
    assert ("VLLM_ROCM_USE_AITER" in report.environment) == keeps_aiter


@pytest.mark.parametrize("name", ["FusedMoEKernel", "CompressedTensorsConfig"])
def test_a_backend_that_was_asked_for_stops_without_its_names(name, model):
    [(module, path), *_] = [key for key in FEATURES_OF if key[1].startswith(f"{name}.")]
    report = rehearse_with(partial(rename, module, path), "mi300x", model("k2-int4"), "-tp=8", VLLM_KIMI_BACKEND="w4a8")
    assert report.outcome == "does not start"
    assert path in report.error


def test_rehearse_says_that_it_could_not(model):
    lose = partial(rename, "vllm.v1.worker.cp_utils", "check_attention_cp_compatibility")
    report = rehearse_with(lose, "mi300x", model("k2-int4"), "-tp=8")
    assert (report.starts, report.outcome) == (False, "could not rehearse")
    assert "check_attention_cp_compatibility" in report.error


def test_the_table_has_every_name_that_the_plugin_imports():
    listed = {f"{module}.{name.partition('.')[0]}" for module, name in FEATURES_OF} | {key[0] for key in FEATURES_OF}
    # The stand-ins for a GPU write into these modules, and take no name from them.
    listed |= {"vllm._custom_ops", "vllm.utils.deep_gemm", "vllm.distributed"}
    imported = {
        f"{node.module}.{alias.name}"
        for path in SOURCE_FILES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm"
        for alias in node.names
    }
    assert len(imported) > 80
    assert imported - listed == set()


def _defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        if isinstance(node, ast.ClassDef | ast.Module):
            fields = (line for line in node.body if isinstance(line, ast.Assign | ast.AnnAssign))
            yield from (one.id for line in fields for one in ast.walk(line) if isinstance(one, ast.Name))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def _read(tree):
    libraries = {one.name for node in ast.walk(tree) if isinstance(node, ast.Import) for one in node.names} - {"vllm"}
    for node in ast.walk(tree):
        is_read = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load) and not node.attr.startswith("__")
        if is_read and not f"{ast.unparse(node)}.".startswith(tuple(f"{name}." for name in libraries)):
            yield node.attr


def test_the_table_has_every_attribute_that_a_server_reads():
    """An attribute is taken for vLLM's unless the plugin, Python or one of these libraries has one of that name."""
    trees = {
        path: ast.parse(path.read_text()) for path in SOURCE_FILES if "tools" not in path.relative_to(PACKAGE).parts
    }
    others = (
        str,
        dict,
        list,
        set,
        re.Pattern,
        ExitStack,
        Path,
        logging.Logger,
        torch.Tensor,
        torch.nn.Module(),
        BaseModel,
    )
    known = {name for tree in trees.values() for name in _defined(tree)}.union(*map(dir, others))
    known |= {"_replace", "buffer", "co_names", "exec_module", "f_globals", "obj", "set", "value", "wait"}
    # A checkpoint's own fields, the plugin's mark on a layer, and what vLLM's constructors hand the plugin.
    known |= {"moe_intermediate_size", "to_dict", "packed_names", "apply_weights", "worker"}
    integration = [tree for path, tree in trees.items() if "integration" in path.parts and path.name != "versions.py"]
    read = {name for tree in integration for name in _read(tree)} - known
    assert len(read) > 120
    assert read - {part for _, name in FEATURES_OF for part in name.split(".")} == set()
