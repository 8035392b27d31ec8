import json
import subprocess
import sys

import pytest

from tests.helpers.engine.engines import engine
from tests.helpers.models.published import STAND_INS
from tests.helpers.plans import parse_with_vllm, write_model
from vllm_kimi_plugin.models import files

K25, K3, V4, V32 = (
    "moonshotai__Kimi-K2.5",
    "moonshotai__Kimi-K3",
    "deepseek-ai__DeepSeek-V4-Flash",
    "deepseek-ai__DeepSeek-V3.2",
)


@pytest.mark.parametrize(
    ("name", "options", "fits", "gigabytes"),
    [
        (K25, "--gpu h200 --gpus 8", True, 595),
        (K25, "--gpu MI325X --gpus 4", True, 595),
        (K3, "--gpu mi325x --gpus 8", True, 1561),
        (K3, "--gpu h200 --gpus 8", False, 1561),
        (K3, "--gpu h200 --gpus 16", True, 1561),
        (V4, "--gpu mi300x --gpus 1", True, 159),
        (V4, "--gpu mi300x --gpus 1 --speculative", True, 159),
        (V4, "--gpu mi300x --gpus 1 --backend fp8-compute", False, 286),
        (V32, "--gpu h200 --gpus 8 --kv-cache-dtype fp8", True, 674),
        ("meta-llama__Meta-Llama-3.1-405B", "--gpu h100 --gpus 8", False, 812),
        ("Qwen__Qwen3-VL-235B-A22B-Instruct", "--gpu mi300x", True, 471),
    ],
)
def test_real_models(cli, tmp_path, name, options, fits, gigabytes):
    (tmp_path / "model.json").write_text(json.dumps(STAND_INS[name]))
    plan = cli("plan", tmp_path / "model.json", *options.split())
    assert plan["fits"] == fits == (plan["smallest"]["gpus"] <= plan["gpus"])
    assert plan["weight_bytes"] == pytest.approx(gigabytes * 1e9, rel=0.03)
    assert plan["weight_bytes"] / plan["gpus"] <= plan["weight_bytes_per_gpu"] < plan["peak_bytes_per_gpu"] + 1
    assert len(plan["commands"]) == plan["nodes"] * fits
    for command in plan["commands"]:
        served = parse_with_vllm(" ".join([command, *plan["options"].values()]))
        assert served.tensor_parallel_size * served.pipeline_parallel_size == plan["gpus"]


@pytest.mark.parametrize(
    ("scheme", "gpu", "backend"), [("int4", "mi300x", "auto"), ("nvfp4", "h200", "auto"), ("mxfp4", "mi355x", "w4a16")]
)
def test_equals_what_the_engine_loads(cli, tiny, scheme, gpu, backend):
    folder = tiny(scheme).folder
    plan = cli("plan", folder, "--gpu", gpu, "--backend", backend)
    with engine(folder, {"dtype": "bfloat16"}, gpu=gpu, backend=backend, VLLM_KIMI_SELF_CHECK="off") as running:
        # The attention layers' few scalars are not weights, nor are the places for tensors that loading discards.
        weights = [one for one in running.model.parameters() if getattr(one, "weight_loader_numel", one.numel()) > 1]
        storages = {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in weights}
        logged, log = running.choices(), running.log()
    assert plan["weight_bytes"] == plan["weight_bytes_per_gpu"] == sum(storages.values())
    keys = ("kind", "format", "backend", "kernel")
    assert {tuple(map(one.get, keys)) for one in plan["layers"]} == {tuple(map(one.get, keys)) for one in logged}
    assert f"attention: backend={plan['attention_backend']} block_size={plan['attention']['block_size']}" in log


def test_k3s_narrow_slices_are_padded_less_than_by_stock(cli, tmp_path):
    folder = write_model(tmp_path, "k3", "mxfp4")
    ours, stock = (
        cli("plan", folder, "--gpu=mi300x", "--tensor-parallel-size=32", "--backend", name)
        for name in ("w4a8", "stock")
    )
    experts = 92 * 896 * 3 * 3584 * 17 / 32
    assert stock["weight_bytes_per_gpu"] - ours["weight_bytes_per_gpu"] == pytest.approx(
        experts * (256 - 128), rel=0.03
    )


def test_an_awkward_path_stays_one_word(cli, tmp_path):
    folder = write_model(tmp_path / "it's $(my) model; ü")
    assert parse_with_vllm(cli("plan", folder / "config.json", "--gpu=h200")["command"]).model_tag == str(folder)
    assert "Fewest GPUs that fit: 2 (TP 2)" in cli("plan", folder, "--gpu=h200", as_json=False)


def test_a_config_saved_on_windows(cli, tmp_path):
    clean, path = cli("plan", write_model(tmp_path), "--gpu=h200"), tmp_path / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert cli("plan", tmp_path, "--gpu=h200") == clean


def test_a_hub_id(cli):
    plan = cli("plan", "ibm-granite/granite-3.1-1b-a400m-instruct", "--gpu=h100")
    assert plan["weight_bytes"] == pytest.approx(2 * 1_334_625_280, rel=1e-4)
    assert plan["command"].startswith("vllm serve ibm-granite/")


def test_imports_nothing_heavy(tmp_path):
    script = (
        "import sys; from vllm_kimi_plugin.cli.main import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    )
    assert not subprocess.run([sys.executable, "-c", script, "plan", write_model(tmp_path), "--gpu=mi300x"]).returncode


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, "--gpu a100", "unknown GPU 'a100'"),
        ({}, "", "name one with --gpu"),
        ({}, "--gpu mi300x --no-aiter", "AITER, which is not installed"),
        ({"name": "v3.2"}, "--gpu mi355x --no-aiter", "AITER, which is not installed"),
        ({}, "--gpu h200 --tensor-parallel-size 16", "8 output groups do not divide by 16"),
        ({}, "--gpu h200 --tensor-parallel-size 4 --decode-context-parallel-size 8", "DCP 8 does not divide TP 4"),
        ({}, "--gpu h200 --gpus 8 --data-parallel-size 3", "no layout of 8 GPUs"),
        ({"max_position_embeddings": 4096}, "--gpu h200 --max-model-len 4097", "more than this model's 4096"),
        ({}, "--gpu h200 --users 10", "needs --max-model-len"),
        ({}, "--gpu h200 --max-num-seqs 64 --max-num-batched-tokens 32", "less than --max-num-seqs 64"),
        ({}, "--gpu h200 --fp8-dense", "no 16-bit attention or shared experts"),
        ({"num_nextn_predict_layers": 0}, "--gpu h200 --speculative", "no draft layers"),
        ({"model_type": "mamba"}, "--gpu h200 --speculative", "model_type='mamba'"),
        ({"model_type": "mamba"}, "--gpu mi300x --no-aiter", "takes AITER to be installed"),
        ({"hidden_size": "big"}, "--gpu h200", "hidden_size"),
        ({"num_hidden_layers": 10**9}, "--gpu h200", "num_hidden_layers"),
        ({"compress_ratios": 4}, "--gpu h200", "compress_ratios must be a list"),
        ({"quantization_config": {"quant_method": "gguf"}}, "--gpu h200 --fp8-dense", "quant_method='gguf'"),
        ({"quantization_config": {"quant_method": "quark"}}, "--gpu h200", "lacks quantization_config.global"),
    ],
)
def test_a_bad_request(cli, tmp_path, changes, options, cause):
    assert cause in cli("plan", write_model(tmp_path, **changes), *options.split(), fails=True)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", None, "No such file"),
        ("config.json", b'{"a": ', "not valid JSON"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", b"[" * 40 + b"]" * 40, "nested deeper"),
        ("config.json", b"[" * 10**6, "nested deeper"),
        ("config.json", b" " * (files.MAX_CONFIG_BYTES + 1), "larger than the limit"),
        ("model.safetensors", b"version https://git-lfs", "Git LFS pointer"),
        ("model.safetensors", b"\x20" + b"\0" * 7 + b"{", "truncated"),
        ("model.safetensors", b"\x02" + b"\0" * 7 + b"[]", "truncated"),
        ("model.safetensors", b"\x02" + b"\0" * 7 + b"{}more", "lists 0 bytes of tensors, and it has 4"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file(cli, tmp_path, name, content, cause):
    path = write_model(tmp_path) / name
    path.write_bytes(content) if content else path.unlink()
    error = cli("plan", tmp_path, "--gpu=h200", fails=True)
    assert cause in error
    assert name in error


def test_draft_layers_are_listed_only_when_they_are_loaded(cli, tmp_path):
    model = write_model(tmp_path, dialect="v4-nvfp4")
    for flags, formats in (([], {"nvfp4"}), (["--speculative"], {"nvfp4", "mxfp4"})):
        layers = cli("plan", model, "--gpu=h200", "--gpus=8", *flags)["layers"]
        assert {layer["format"] for layer in layers if layer["kind"] == "MoE experts"} == formats
