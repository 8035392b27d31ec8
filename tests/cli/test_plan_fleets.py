"""What `plan` chooses. test_plan_capacity.py holds its figures to vLLM."""

import copy
import json
import re
import shlex

import pytest

from tests.helpers.fakes.quantization import CONFIGS
from tests.helpers.models.configs import MODELS
from tests.helpers.rehearsal.configs import write
from vllm_kimi_plugin.models.parts import Parallelism
from vllm_kimi_plugin.tools.planner.command import fp8_option
from vllm_kimi_plugin.tools.planner.layouts import nodes_for

NEED = "--users=1000 --max-model-len=262144"


def value_of(option, command):
    return json.loads(next(word for word in shlex.split(command) if word.startswith(option)).partition("=")[2])


@pytest.mark.parametrize(("model", "gpu"), [("k2-int4", "h200"), ("k3-mxfp4", "mi350x"), ("v4-mxfp4", "h20")])
def test_no_layout_of_the_sizes_tried_needs_fewer_gpus(plan, model, gpu):
    found = plan(model, f"--gpu={gpu} {NEED}")
    assert (found["replicas"] - 1) * found["users_per_replica"] < 1000 <= found["replicas"] * found["users_per_replica"]
    assert found["total_gpus"] == found["replicas"] * found["gpus"]
    assert found["pipeline_parallel"] == 1
    for gpus in (4, 8, 16, 32):
        options = f"--gpu={gpu} --gpus={gpus} --max-model-len=256K --kv-cache-dtype=fp8 --max-num-batched-tokens=2048"
        for other in plan(model, options)["layouts"]:
            if other["fits"] and other["recommended"] and other["pipeline_parallel"] == 1:
                assert -(-1000 // other["users_per_replica"]) * gpus >= found["total_gpus"]


@pytest.mark.parametrize(
    ("model", "options", "flags"),
    [
        ("k2-int4", "--users=1000", ["--kv-cache-dtype=fp8"]),
        ("k2-int4", "--users=20", []),
        ("k2-int4", "--users=1000 --kv-cache-dtype=auto", []),
        ("v4-mxfp4", "--users=1000", ["--max-num-batched-tokens=2048"]),
        ("v4-mxfp4", "--users=2", []),
        ("v4-mxfp4", "--users=1000 --max-num-batched-tokens=16384", ["--max-num-batched-tokens=16384"]),
    ],
)
def test_precision_and_batch_give_way_only_to_save_gpus(plan, model, options, flags):
    found = plan(model, f"--gpu=h200 --max-model-len=256K {options}")
    assert found["fleets"][0]["flags"] == ["--max-model-len=262144", *flags]
    assert set(flags) <= set(shlex.split(found["command"]))


def test_a_replica_of_a_given_size(plan):
    found = plan("k2-int4", f"--gpu=h200 --gpus=8 {NEED}")
    assert (found["layout"], len(found["fleets"])) == ("TP 8 with DCP 8", 1)


def test_max_num_seqs_limits_the_users_but_not_the_cache(plan):
    found = plan("k2-int4", "--gpu=h200 --gpus=8 --users=100 --max-model-len=4K --max-num-seqs=4")
    assert (found["layout"], found["users_per_replica"], found["replicas"]) == ("DP 8 x TP 1 with EP", 32, 4)
    assert found["concurrent_requests"] > 100


def test_dcp_is_offered_and_deep_pipelines_are_not(plan):
    found = plan("k2-int4", "--gpu=h200")
    assert (found["layout"], found["smallest"]["layout"]) == ("TP 8", "TP 8")
    assert found["options"]["8.0 times the KV cache"] == "--decode-context-parallel-size=8"
    assert {one["pipeline_parallel"] for one in found["layouts"] if not one["recommended"]} == {2, 4, 8}
    assert " PP " not in plan("k2-int4", "--gpu=h200", as_json=False)


def test_options_that_exclude_each_other_say_so(plan):
    dcp, *_, draft = plan("k3-mxfp4", "--gpu=mi325x")["options"]
    assert (dcp.endswith("KV cache, but not with the draft"), draft) == (True, "speculative decoding")
    assert "DCP" in plan("k3-mxfp4", "--gpu=mi325x --gpus=8 --decode-context-parallel-size=8 --speculative")["why_not"]


def test_each_node_gets_a_command(plan):
    found = plan("k3-mxfp4", "--gpu=h200")
    first, second = map(shlex.split, found["commands"])
    assert (found["layout"], found["command"]) == ("TP 8 x PP 2", found["commands"][0])
    assert set(first) ^ set(second) == {"--node-rank=0", "--node-rank=1", "--headless"}
    assert {"--nnodes=2", "--mm-encoder-tp-mode=data"} <= set(first)
    assert "ray" not in found["command"].split("--", 1)[1]


@pytest.mark.parametrize(
    ("layout", "nodes"),
    [((8, 1), 1), ((1, 6), 1), ((16, 1), 2), ((4, 3), 3), ((2, 6), 2), ((1, 9), 3), ((1, 1, True, 12), 2)],
)
def test_nodes_are_filled_alike(layout, nodes):
    assert nodes_for(Parallelism(*layout)) == nodes


@pytest.mark.parametrize(
    ("model", "options", "verdict", "cause"),
    [
        ("k3-mxfp4", "--gpu=h200 --gpus=8", "DOES NOT FIT", "no room"),
        ("k3-mxfp4", "--gpu=h100 --gpus=8 --users=5", "DOES NOT FIT", "no room"),
        ("v4-mxfp4", "--gpu=mi300x --gpus=1 --max-model-len=1M --gpu-memory-utilization=0.85", "DOES NOT FIT", "holds"),
        ("k3-mxfp4", "--gpu=mi325x --gpus=8 --max-num-seqs=8192", "DOES NOT FIT", "lower --max-num-seqs"),
        ("k3-mxfp4", "--gpu=h200 --gpus=16 --kv-cache-dtype=fp8", "CANNOT RUN", "FP8 queries"),
        ("k2-int4", "--gpu=h100 --gpus=16 --data-parallel-size=1 --speculative", "CANNOT RUN", "pipeline"),
    ],
)
def test_no_command(plan, model, options, verdict, cause):
    options += " --tensor-parallel-size=8" * ("--speculative" in options)
    found, text = plan(model, options), plan(model, options, as_json=False)
    assert (found["fits"], found["command"], found["commands"], found["options"]) == (False, None, [], {})
    assert cause in found["why_not"]
    assert verdict in text
    assert "vllm serve" not in text


def test_k3_on_hopper_is_never_given_an_fp8_cache(plan):
    assert "fp8" not in " ".join(plan("k3-mxfp4", f"--gpu=h200 {NEED}")["fleets"][0]["flags"])


def test_k3_gets_no_more_sequences_than_it_has_state_for(plan):
    found = plan("k3-mxfp4", "--gpu=mi325x --gpus=8 --gpu-memory-utilization=0.82")
    blocks = found["kv_cache_tokens"] / found["block_size"]
    assert value_of("--max-num-seqs", found["command"]) < blocks < 1024


@pytest.mark.parametrize(
    ("model", "folder", "method", "tokens", "draft"),
    [
        ("k2-int4", "model", "eagle3", 3, "lightseekorg/kimi-k2.5-eagle3-mla"),
        ("k2-nvfp4", "k2.5/Kimi-K2.6-NVFP4", "eagle3", 3, "lightseekorg/kimi-k2.6-eagle3-mla"),
        ("k3-mxfp4", "model", "dspark", 8, "RedHatAI/Kimi-K3-speculator.dspark"),
        ("v3.2", "model", "mtp", 3, None),
        ("v4-mxfp4", "model", "mtp", 2, None),
        ("v4-dspark", "model", "dspark", 7, None),
    ],
)
def test_drafts_are_the_recipes(cli, tmp_path, model, folder, method, tokens, draft):
    found = cli("plan", write(tmp_path / folder, {"config.json": MODELS[model]}), "--gpu=mi355x", "--speculative")
    config = value_of("--speculative-config", found["command"])
    assert (config["method"], config["num_speculative_tokens"], config.get("model")) == (method, tokens, draft)


def test_fp8_dense_cuts_a_third_of_what_k2_reads(plan):
    dense = plan("k2-int4", "--gpu=h200 --fp8-dense")["fp8_dense"]
    assert dense["read_bytes_per_token"] / dense["read_bytes_per_token_without"] == pytest.approx(2 / 3, abs=0.03)
    assert "quantization-config" not in plan("k2-int4", f"--gpu=h200 {NEED}")["command"]


def test_fp8_dense_leaves_quantized_layers_routers_and_towers_alone(cli, tmp_path):
    config = copy.deepcopy(MODELS["k2-nvfp4"])
    config["text_config"]["quantization_config"]["ignore"].remove("*shared_experts*")
    found = cli("plan", write(tmp_path, {"config.json": config}), "--gpu=h200", "--fp8-dense")
    assert found["fp8_dense"]["modules"] == ["self_attn"]

    patterns = value_of("--quantization-config", shlex.quote(fp8_option(["self_attn", "shared_experts"])))["targets"]
    taken = ["model.layers.1.self_attn.o_proj", "language_model.model.layers.1.mlp.shared_experts.down_proj"]
    left = ["model.layers.1.mlp.gate", "model.layers.1.self_attn.indexer.wk", "vision_tower.layers.0.self_attn.q_proj"]
    assert [name for name in taken + left if any(re.match(pattern[3:], name) for pattern in patterns)] == taken


@pytest.mark.parametrize(
    ("changes", "bits"),
    [
        ({"symmetric": False}, 4 + 20 / 32),
        ({"symmetric": False, "group_size": 128}, 4 + 20 / 128),
        ({"group_size": 16}, 5),
        ({"group_size": None, "strategy": "channel"}, 4),
        ({"num_bits": 8}, 8.5),
    ],
)
def test_scales_and_zero_points_of_a_scheme_left_to_stock(cli, tmp_path, changes, bits):
    def size(changes):
        config = copy.deepcopy(MODELS["k2-int4"])
        for group in config["text_config"]["quantization_config"]["config_groups"].values():
            group["weights"] |= changes
        return cli("plan", write(tmp_path, {"config.json": config}), "--gpu=h200", "--backend=stock")["weight_bytes"]

    experts = 60 * 384 * 3 * 7168 * 2048
    assert (size(changes) - size({})) * 8 / experts == pytest.approx(bits - 4.5, abs=0.01)


def test_sglangs_copy_of_v4(cli, tmp_path):
    config = {**MODELS["v4-mxfp4"], "model_type": "deepseek_ref", "quantization_config": CONFIGS["fp8"]}
    del config["expert_dtype"]
    found = cli("plan", write(tmp_path, {"config.json": config}), "--gpu=h200")
    assert (found["is_refused"], found["command"]) == (True, None)
    assert {layer["format"] for layer in found["layers"]} == {"fp8-block"}

    advice = json.loads("{" + re.search("put (.*) in config.json", found["why_not"])[1] + "}")
    edited = cli("plan", write(tmp_path, {"config.json": config | advice}), "--gpu=h200")
    assert edited["command"]
    assert (edited["layouts"], edited["kv_cache_tokens"]) == (found["layouts"], found["kv_cache_tokens"])


@pytest.mark.parametrize(
    "option", ["--max-model-len=0", "--max-model-len=1G", "--gpu-memory-utilization=92", "--users=0"]
)
def test_a_bad_number(plan, capsys, option):
    with pytest.raises(SystemExit):
        plan("k2-int4", f"--gpu=h200 {option}")
    assert f"{option.partition('=')[2]!r} is not" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "method", "name"),
    [
        ({"bits": 4, "group_size": 128, "sym": True}, "gptq", "int4-fp16-g128"),
        ({"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}, "awq", "int4-zp-g128"),
    ],
)
def test_settings_in_a_second_file_are_planned_and_named_to_vllm(cli, tmp_path, fields, method, name):
    config = copy.deepcopy(MODELS["k2-int4"])
    config.pop("quantization_config", None)
    del config["text_config"]["quantization_config"]
    files = {"config.json": config, "quantize_config.json": fields}
    found = cli("plan", write(tmp_path, files), "--gpu=mi325x")
    assert (found["layers"][0]["format"], f"--quantization={method}" in found["command"]) == (name, True)
