"""What is settled before any weight is read, on the configs that vLLM's own parser makes."""

import csv
import json
import os
import pickle
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.helpers.data import real_configs
from tests.helpers.engine.engines import engine_config
from tests.helpers.fakes.quantization import CONFIGS
from tests.helpers.models.configs import EAGLE3_MLA, K3_DSPARK
from tests.helpers.rehearsal.configs import EAGLE3, OWN, checkpoint, files_of, write
from tests.helpers.rehearsal.planted import experts, rehearse_with, said
from tests.helpers.rehearsal.stage import on_stage, rehearse
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.models.describe import describe_model
from vllm_kimi_plugin.selection import attention
from vllm_kimi_plugin.selection.aiter import SITU_ACTIVATIONS
from vllm_kimi_plugin.selection.request import AITER
from vllm_kimi_plugin.tools.configs import read_config
from vllm_kimi_plugin.tuning.aiter_tables.installed import Aiter
from vllm_kimi_plugin.tuning.aiter_tables.merge import SHIPPED
from vllm_kimi_plugin.tuning.aiter_tables.table import BLOCK_SCALE, to_csv

FUSION_ON = "-cc.pass_config.fuse_allreduce_rms=true"


def _described(folder):
    from vllm_kimi_plugin.integration.deployment import sizer_of

    sizer = sizer_of(engine_config(folder, "-tp", 1))
    return sizer and sizer.model


def _can_be_sized(name):
    files = files_of(name)
    try:
        return describe_model(files["config.json"]).family != "gqa"
    except PluginError:
        return False


@pytest.mark.parametrize(
    "name", [*OWN, *(pytest.param(name, marks=pytest.mark.slow) for name in real_configs() if _can_be_sized(name))]
)
def test_the_engines_config_describes_the_model_that_its_file_does(name, tmp_path):
    folder = checkpoint(name, tmp_path, short=False)
    in_engine, in_file = on_stage("h200", _described, folder), describe_model(read_config(folder / "config.json"))
    assert (in_engine.family, in_engine.layers, in_engine.drafts) == (in_file.family, in_file.layers, in_file.drafts)


def test_v4_gets_aiter_and_the_fit_check(tmp_path):
    folder = checkpoint("v4-mxfp4", tmp_path, short=False)
    assert on_stage("mi300x", _settled, folder).variables == {AITER: "1"}
    assert "fp8-compute does not fit" in rehearse("mi300x", folder, VLLM_KIMI_BACKEND="fp8-compute").error


def test_a_kv_dtype_that_we_know_no_backend_for_is_left_to_vllm_on_hopper(model):
    report = rehearse_with(_forget_hoppers_backends, "h200", model("k2-int4"), "-tp", 8, "--kv-cache-dtype=fp8")
    assert report.starts, report.traceback
    assert said(report, "vLLM is likely to fail: no attention backend")


@pytest.mark.parametrize("gpu", ["h200", "mi300x"])
def test_the_logged_attention_is_the_batch_invariant_one_that_is_built(gpu, model):
    variables = {"VLLM_BATCH_INVARIANT": "1", AITER: str(int(gpu != "h200"))}
    report = rehearse(gpu, model("k2-int4"), "-tp", 8, "--kv-cache-dtype=fp8", **variables)
    assert "TRITON_MLA" in {layer["kernel"] for layer in report.layers}, report.traceback
    assert said(report, "attention: backend=TRITON_MLA")


def _forget_hoppers_backends():
    attention._ORDER["mla"] = (("FLASH_ATTN_MLA",), ())


def _settled(folder, *flags):
    config = engine_config(folder, *flags)
    return SimpleNamespace(
        variables={name: os.environ[name] for name in (AITER, SITU_ACTIVATIONS) if name in os.environ},
        aiters_own={name for name in os.environ if name.startswith("AITER_SITUV2")},
        has_aiter_mla=f"{AITER}_MLA" not in os.environ,
        is_fused=config.compilation_config.pass_config.fuse_allreduce_rms,
    )


@pytest.mark.parametrize(
    ("gpu", "variables", "activations"),
    [
        ("mi355x", {}, "a8w4"),
        ("mi355x", {AITER: "1"}, "a8w4"),
        ("mi355x", {"VLLM_STRICT_QUANT_SCHEME": "1"}, "a16w4"),
        ("mi355x", {"VLLM_KIMI_PRECISION": "exact"}, "a16w4"),
        ("mi355x", {SITU_ACTIVATIONS: "a4w4"}, "a4w4"),
        ("mi355x", {AITER: "1", "VLLM_KIMI_BACKEND": "stock"}, None),
        ("mi300x", {}, None),
    ],
)
def test_k3_gets_no_4_bit_activations_unasked(gpu, variables, activations, model):
    settled = on_stage(gpu, _settled, model("k3-mxfp4"), "-tp", 8, **variables)
    assert settled.variables.get(SITU_ACTIVATIONS) == activations
    if activations:
        assert settled.aiters_own == {f"AITER_SITUV2_{activations.upper()}"} - {"AITER_SITUV2_A16W4"}


@pytest.mark.parametrize(
    ("gpu", "flags", "is_fused"),
    [
        ("mi355x", [], False),
        ("mi355x", ["--moe-backend=flydsl"], False),
        ("mi300x", ["--moe-backend=flydsl"], False),
        ("mi355x", ["-ep"], True),
        ("mi300x", [], True),
    ],
)
def test_the_fusion_is_off_just_where_flydsl_runs(gpu, flags, is_fused, model):
    assert on_stage(gpu, _settled, model("k2-int4"), "-tp", 8, *flags).is_fused == is_fused


def test_a_fusion_that_the_user_wants_rules_flydsl_out(model):
    assert experts(rehearse("mi355x", model("k2-int4"), "-tp", 8, FUSION_ON)) == {("adaptive", "plugin")}
    both = rehearse("mi355x", model("k2-int4"), "-tp", 8, FUSION_ON, "--moe-backend=flydsl")
    assert "reported to be wrong with fuse_allreduce_rms" in "".join(both.warnings)


def test_a_known_model_that_cannot_be_sized_is_named(tmp_path):
    config = files_of("k2-int4")["config.json"]
    config["text_config"] |= {"num_hidden_layers": 2, "moe_layer_freq": 1.0}
    report = rehearse("h200", write(tmp_path / "odd", {"config.json": config}), "-tp", 8)
    [warning] = [line for line in report.warnings if "cannot size" in line]
    assert "moe_layer_freq" in warning
    assert said(report, "MoE experts: format=int4")


@pytest.mark.parametrize(
    ("quantization", "name"), [(None, "unquantized"), (CONFIGS["fp8"], "fp8"), (CONFIGS["int4"], None)]
)
def test_a_named_backend_that_can_serve_no_layer_is_a_warning(quantization, name, tmp_path):
    config = files_of("k2-int4")["config.json"]["text_config"]
    config |= {"model_type": "deepseek_v3", "num_hidden_layers": 2, "quantization_config": quantization}
    report = rehearse("h200", write(tmp_path / "v3", {"config.json": config}), "-tp", 8, VLLM_KIMI_BACKEND="w4a8")
    assert [line.split()[-3] for line in said(report, "serves no layer")] == [name] * bool(name)


def test_load_checks_that_cannot_run_are_named(model):
    report = rehearse_with(_with_checks_under_tensorizer, "h200", model("k2-int4"), "-tp", 8)
    assert len([line for line in report.warnings if "cannot run with --load-format=tensorizer" in line]) == 1


def _with_checks_under_tensorizer():
    """A rehearsal turns the checks off, and that loader is not installed."""
    from vllm_kimi_plugin.integration import takeover

    describe = takeover.describe_deployment

    def describe_with_checks(config, gpu):
        config.load_config.load_format, deployment = "tensorizer", describe(config, gpu)
        return replace(deployment, settings=replace(deployment.settings, self_check=True))

    takeover.describe_deployment = describe_with_checks


def _install_aiter(parent):
    """One that has the kernels which the predicted rows name."""
    with (SHIPPED / "predicted" / f"{BLOCK_SCALE.stem}.csv").open() as file:
        rows = {(row["gfx"], row["kernelName"]): row for row in csv.DictReader(file)}.values()
    configs = parent / "aiter" / "configs"
    configs.mkdir(parents=True)
    own = [{**row, "M": str(index + 1), "N": "64", "us": "1"} for index, row in enumerate(rows)]
    (configs / f"{BLOCK_SCALE.stem}.csv").write_text(to_csv(own))
    Aiter.find = lambda: Aiter(configs.parent)


def _config_for_ray(folder):
    """Ray is not installed. Making the config only looks for it, and for its executor's class."""
    from vllm.v1.executor import Executor, ray_utils

    ray_utils.assert_ray_available, Executor.get_class = lambda: None, lambda _config: Executor
    _install_aiter(folder.parent)
    return engine_config(folder, "-tp", 8, "--distributed-executor-backend=ray")


def _drive(folder):
    config = _config_for_ray(folder)
    table = os.environ[BLOCK_SCALE.variable]
    return pickle.dumps(config), config.parallel_config.ray_runtime_env, table, Path(table).read_text()


def _work(pickled):
    """As an actor that made its imports with AITER off."""
    from vllm._aiter_ops import rocm_aiter_ops
    from vllm.v1.worker import worker_base

    import vllm_kimi_plugin

    passes = sys.modules["vllm.compilation.passes.pass_manager"]
    assert not rocm_aiter_ops.is_enabled()
    assert not hasattr(passes, "RocmAiterAllReduceFusionPass")
    vllm_kimi_plugin.register()
    worker_base.WorkerBase(pickle.loads(pickled), 0, 0, "")
    has_passes = hasattr(passes, "RocmAiterAllReduceFusionPass")
    return bool(rocm_aiter_ops.is_enabled()), has_passes, Path(os.environ[BLOCK_SCALE.variable]).read_text()


def test_a_ray_worker_on_another_node_gets_the_switches_and_tables(model, tmp_path):
    pickled, runtime, path, table = on_stage("mi300x", _drive, model("k2-int4"))
    assert runtime == {"env_vars": {AITER: "1"}}
    shutil.rmtree(Path(path).parent)
    elsewhere = {"VLLM_CACHE_ROOT": str(tmp_path / "other node"), BLOCK_SCALE.variable: path}
    assert on_stage("mi300x", _work, pickled, **elsewhere) == (True, True, table)


def _sizes_noted(folder, speculation):
    config = engine_config(folder, "-tp", 8, "--speculative-config", json.dumps(speculation))
    draft = replace(config, model_config=config.speculative_config.draft_model_config, quant_config=None)
    return [hasattr(one.model_config, "kimi_plugin_expanded_bytes") for one in (config, draft)]


def test_a_drafts_config_settles_nothing(model, tmp_path):
    draft = write(tmp_path / "draft", {"config.json": {**EAGLE3, "architectures": ["LlamaForCausalLM"]}})
    speculation = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 1}
    assert on_stage("h200", _sizes_noted, model("k2-int4"), speculation) == [True, False]


def _after_a_failure_in(step, folder):
    """The environment and the config of a driver for Ray, when vLLM turns out to differ at the end of this step."""
    from vllm._aiter_ops import rocm_aiter_ops

    from vllm_kimi_plugin.integration import preflight
    from vllm_kimi_plugin.integration.patches import compat, probes

    def fail_once(*arguments):
        setattr(owner, step, real)
        real(*arguments)
        raise probes.ChangedError("planted")

    if step:
        owner = compat if hasattr(compat, step) else preflight
        real = getattr(owner, step)
        setattr(owner, step, fail_once)
    os.environ["VLLM_KIMI_MEASURE"] = "on" if step == "measure_once" else "off"
    from vllm_kimi_plugin.integration.measure import first_start

    first_start._FirstStart.run = lambda *_: None
    config = _config_for_ray(folder)
    environment = {name: value for name, value in os.environ.items() if "AITER" in name}
    added = {name for name in vars(config.model_config) if name.startswith("kimi") and name != compat.STEPPED_ASIDE}
    settings = repr(config.compilation_config), config.parallel_config.ray_runtime_env
    return (
        environment,
        bool(rocm_aiter_ops.is_enabled()),
        added,
        settings,
        hasattr(config.model_config, compat.STEPPED_ASIDE),
    )


@pytest.mark.parametrize("name", ["k2-int4", "k3-mxfp4"])
def test_stepping_aside_leaves_the_environment_and_the_config_as_without_the_plugin(name, tmp_path):
    def after(step, **variables):
        folder = checkpoint(name, tmp_path / f"{step}{len(variables)}")
        return on_stage("mi355x", _after_a_failure_in, step, folder, **variables)

    *without, _ = after("", VLLM_PLUGINS="")
    assert all(changed != stock for changed, stock in zip(after(""), without, strict=False))
    steps = "sizer_of _merge_aiter_tables note_size settle_attention measure_once _keep_aiter_accurate hand_over"
    for step in (*steps.split(), "refresh_aiter_flags"):
        assert after(step) == (*without, True), step


AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": True, "data_type": "int"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}


@pytest.mark.parametrize(
    ("name", "quantization", "gpu", "variables"),
    [
        ("v4-mxfp4", AUTO_ROUND, "mi300x", {AITER: "1"}),
        ("k2-int4", AWQ, "mi300x", {AITER: "1"}),
        ("k3-mxfp4", AUTO_ROUND, "mi355x", {AITER: "1"}),
    ],
)
def test_attention_follows_the_architecture_whatever_the_quantization(name, quantization, gpu, variables, tmp_path):
    config = files_of(name)["config.json"]
    config.get("text_config", config)["quantization_config"] = quantization
    config["quantization_config"] = quantization
    assert on_stage(gpu, _settled, write(tmp_path / "model", {"config.json": config}), "-tp", 8).variables == variables


@pytest.mark.parametrize(("connector", "keeps_aiter"), [("Offloading", True), ("Nixl", False)])
def test_only_nixl_keeps_aiter_from_verifying_a_draft_with_dcp(connector, keeps_aiter, model, tmp_path):
    draft = {"method": "eagle3", "model": str(write(tmp_path / "draft", {"config.json": EAGLE3_MLA}))}
    transfer = json.dumps({"kv_connector": f"{connector}Connector", "kv_role": "kv_consumer"})
    flags = ["-tp=8", "-dcp=8", "--block-size=64", "-sc", json.dumps({**draft, "num_speculative_tokens": 3})]
    settled = on_stage("mi300x", _settled, model("k2-int4"), *flags, "--kv-transfer-config", transfer)
    assert settled.has_aiter_mla == keeps_aiter


@pytest.mark.parametrize(("interleave", "backend"), [(1, "ROCM_AITER_MLA"), (64, "TRITON_MLA")])
def test_vllm_says_whether_aiter_verifies_a_draft_with_dcp(interleave, backend, model, tmp_path):
    draft = {"method": "eagle3", "model": str(write(tmp_path / "draft", {"config.json": EAGLE3_MLA}))}
    flags = ["-tp=8", "-dcp=8", f"--cp-kv-cache-interleave-size={interleave}", "--block-size=64"]
    report = rehearse("mi300x", model("k2-int4"), *flags, "-sc", json.dumps({**draft, "num_speculative_tokens": 3}))
    assert {layer["kernel"] for layer in report.layers if "self_attn" in layer["example"]} >= {backend}, report.error
    assert said(report, f"attention: backend={backend}")


@pytest.mark.parametrize(
    ("gpu", "name", "flags", "reason"),
    [
        ("h200", "k3-mxfp4", "-tp=8 --kv-cache-dtype=fp8", "needs FP8 queries"),
        ("mi300x", "v4-mxfp4", "-tp=8 -dcp=2", "no DCP for sliding windows"),
        ("mi300x", "k3-mxfp4", "-tp=2 -sc DSPARK", "on so few ranks"),
        ("h200", "k3-mxfp4", "-tp=8 -dcp=2 -sc DSPARK", "no DCP for this DSpark draft"),
    ],
)
def test_what_plan_knows_to_be_fatal_is_refused_before_any_layer_is_built(gpu, name, flags, reason, model, tmp_path):
    draft = {"method": "dspark", "model": str(write(tmp_path / "draft", {"config.json": K3_DSPARK}))}
    words = [json.dumps({**draft, "num_speculative_tokens": 8}) if word == "DSPARK" else word for word in flags.split()]
    report = rehearse(gpu, model(name), *words)
    assert (report.outcome, report.layers) == ("does not start", [])
    assert reason in report.error
