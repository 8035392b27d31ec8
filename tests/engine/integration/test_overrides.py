"""GPTQ and AutoRound configs that vLLM refuses or misreads, on its real GPU classes."""

import pytest

from tests.helpers.rehearsal.configs import files_of, write
from tests.helpers.rehearsal.planted import experts
from tests.helpers.rehearsal.stage import rehearse

DOWN = r".*experts\.\d+\.down_proj"


def with_rules(folder, name, field, rules):
    config = files_of(name)["config.json"]
    for one in (config, config["text_config"]):
        if quantization := one.get("quantization_config"):
            one["quantization_config"] = {**quantization, field: rules | quantization.get(field, {})}
    return write(folder, {"config.json": config})


@pytest.mark.parametrize(
    ("name", "field", "rules"),
    [
        ("k2-gptq", "dynamic", {r".*experts\.\d+\.": {"group_size": 32}}),
        ("k2-auto-round", "extra_config", {r".*?experts\.\d+\.": {"sym": False}, "*.mlp.gate": {"bits": 16}}),
    ],
    ids=["gptq", "auto-round"],
)
def test_overrides_that_vllm_does_not_see_are_ours_on_hopper(cli, tmp_path, name, field, rules):
    report = rehearse("h200", with_rules(tmp_path, name, field, rules), "-tp=8")
    assert experts(report) == {("adaptive", "plugin")}, report.error
    assert cli("plan", tmp_path, "--gpu=h200", "-tp=8")["moe_backend"] == "adaptive"


def test_one_override_that_vllm_sees_in_one_layer_and_not_in_the_next(tmp_path):
    rules = {r".*layers\.1\.mlp\.experts": {"group_size": 32}, r".*layers\.2\.mlp\.experts\.\d+\.": {"group_size": 32}}
    folder = with_rules(tmp_path, "k2-gptq", "dynamic", rules)
    report = rehearse("h200", folder, "-tp=8", "--hf-overrides.text_config.num_hidden_layers=3")
    assert experts(report) == {("stock", "HummingIndexedExperts"), ("adaptive", "plugin")}, report.error


def test_vllms_generic_method_is_not_given_zero_points_that_it_would_drop(tmp_path):
    folder = with_rules(tmp_path, "k2-gptq", "dynamic", {r".*\.experts.*": {"sym": False}})
    report = rehearse("mi300x", folder, "-tp=8", VLLM_KIMI_BACKEND="stock")
    assert "vLLM would ignore the config's overrides" in report.error


def test_zero_points_in_only_some_of_a_layer_stop_start_up(tmp_path):
    report = rehearse("h200", with_rules(tmp_path, "k2-gptq", "dynamic", {DOWN: {"sym": False}}), "-tp=8")
    assert "vLLM would ignore the config's overrides" in report.error


def test_vllm_is_never_given_zero_points_as_symmetric(model):
    report = rehearse("h200", model("k2-gptq-zp"), "-tp=8", VLLM_KIMI_BACKEND="stock")
    assert "sym=False" in report.error
