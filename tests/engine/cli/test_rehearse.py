"""`vllm-kimi rehearse`. Two tests start its process; the others use a fork of one that has imported vLLM already."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.rehearsal import stage
from tests.helpers.rehearsal.configs import EAGLE3, checkpoint, write
from vllm_kimi_plugin.cli import rehearse as command
from vllm_kimi_plugin.cli.main import main
from vllm_kimi_plugin.tools.rehearsal.fixes import UNSURE, fix_for
from vllm_kimi_plugin.tools.rehearsal.process import rehearse_in_fork


@pytest.fixture
def rehearse(monkeypatch, capsys):
    """Returns the exit status, and the report or the text."""
    monkeypatch.setattr(command, "rehearse", lambda gpu, words, _verbose: stage.rehearse(gpu, *words))

    def run(*arguments, gpu="mi300x", as_json=True):
        status = main(["rehearse", "--gpu", gpu, *["--json"] * as_json, "--", *map(str, arguments)])
        out = capsys.readouterr().out
        return status, json.loads(out) if as_json else out

    return run


def test_it_needs_no_cuda_toolkit_and_runs_none_of_the_checkpoints_code(tmp_path):
    folder, trace = checkpoint("v4-nvfp4", tmp_path / "my models"), tmp_path / "trace"
    config = json.loads((folder / "config.json").read_text())
    code = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model", "AutoTokenizer": ["custom.T", None]}
    write(folder, {"config.json": {**config, "auto_map": code}, "tokenizer_config.json": {"auto_map": code}})
    for module in ("custom", "vllm", "tilelang"):
        (folder / f"{module}.py").write_text(f"open({str(trace)!r}, 'w')")
    before = sorted(folder.iterdir())
    words = ["rehearse", "--gpu=H200", "--json", "--", "vllm", "serve", ".", "-tp", "8", "--trust-remote-code"]
    done = subprocess.run(
        [sys.executable, "-P", "-m", "vllm_kimi_plugin.cli.main", *words],
        cwd=folder,
        env={**os.environ, "CUDA_HOME": str(tmp_path / "absent"), "PATH": os.defpath},
        capture_output=True,
        text=True,
    )
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr, report["starts"], report["error"]) == (0, "", True, None)
    assert {(layer["backend"], layer["kernel"]) for layer in report["layers"]} >= {
        ("fp8-compute", "TritonOrDeepGemmExperts"),
        ("stock", "FlashInferFp8DeepGEMMDynamicBlockScaledKernel"),
    }
    assert (report["environment"], report["block_size"]) == ({}, 256)
    assert report["kv_cache_tokens"] > report["max_model_len"]
    assert not trace.exists()
    assert sorted(folder.iterdir()) == before


def test_a_process_that_dies_is_no_success(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONHASHSEED", "not a number")
    assert main(["rehearse", "--gpu=mi300x", "--", "MODEL"]) == 3
    text = capsys.readouterr().out
    assert "COULD NOT BE REHEARSED on mi300x: the rehearsal itself ended with status 1" in text
    assert "`vllm-kimi rehearse --verbose` shows why" in text


def test_the_text(rehearse, tmp_path):
    status, text = rehearse(checkpoint("k2-int4", tmp_path), "-tp", 8, as_json=False)
    assert status == 0
    for part in ("KimiMoEMethod", "adaptive", "set:\n  VLLM_ROCM_USE_AITER=1\n", "cannot show", "blocks of 64"):
        assert part in text
    assert text.endswith("requests of 262,144 tokens\nIt builds on mi300x.\n")


def test_the_capacity_is_vllms(rehearse, tmp_path):
    """A real MI300X logged 1,927,444 tokens with these flags."""
    flags = ["--max-model-len=262144", "--max-num-seqs=64", "--kv-cache-dtype=fp8", "--max-num-batched-tokens=2048"]
    model = checkpoint("v4-mxfp4", tmp_path, short=False)
    _, report = rehearse(model, *flags, "--kv-cache-memory-bytes=20000000000")
    assert (report["kv_cache_tokens"], report["kv_cache_bytes_per_gpu"]) == (1_927_444, 20 * 10**9)
    assert report["max_concurrency"] == pytest.approx(1_927_444 / 262_144)
    status, report = rehearse(model, *flags, "--kv-cache-memory-bytes=60000000000")
    assert (status, report["kv_cache_tokens"]) == (1, None)
    assert "--kv-cache-memory-bytes 60.0" in report["error"]


def test_drafts_are_built_and_counted(rehearse, tmp_path):
    eagle = {"method": "eagle3", "model": str(write(tmp_path / "eagle3", {"config.json": EAGLE3}))}
    for name, draft in {"k2-int4": eagle, "v4-nvfp4": {"method": "mtp"}}.items():
        arguments = checkpoint(name, tmp_path), "-tp", 8
        _, alone = rehearse(*arguments)
        _, both = rehearse(*arguments, "--speculative-config", json.dumps({**draft, "num_speculative_tokens": 1}))
        assert [{layer["model"] for layer in one["layers"]} for one in (alone, both)] == [{"model"}, {"model", "draft"}]
        assert both["weight_bytes_per_gpu"] > alone["weight_bytes_per_gpu"]
        assert both["kv_cache_tokens"] < alone["kv_cache_tokens"]


@pytest.mark.parametrize(
    ("flags", "error", "fix"),
    [
        ("--no-such-flag", "PluginError: vllm serve: unrecognized arguments: --no-such-flag", "--help=all"),
        ("--enable-auto-tool-choice --tool-call-parser=kimi", "KeyError: 'invalid tool call parser", "--help=all"),
        ("--gpu-memory-utilization=2", "ValueError: gpu_memory_utilization: Input should be less", "Drop the flag"),
        ("-tp 3", "ValueError: Total number of attention heads (64)", "--tensor-parallel-size"),
        ("-tp 16", "PluginError: this layout needs 16 GPUs", "--nnodes"),
        ("-tp 8 -dp 2", "PluginError: this layout needs 16 GPUs", "--nnodes"),
        ("--gpu-memory-utilization=0.1", "PluginError: the weights take", "more GPUs"),
        ("-tp 8 --kv-cache-memory-bytes=100000000", "ValueError: To serve at least one", "--max-model-len=auto"),
    ],
)
def test_a_refusal_comes_with_its_fix(rehearse, tmp_path, flags, error, fix):
    status, report = rehearse(checkpoint("k2-int4", tmp_path), *flags.split())
    assert (status, report["starts"]) == (1, False)
    assert report["error"].startswith(error)
    assert fix in report["fix"]


def test_a_model_that_cannot_be_read(rehearse, tmp_path):
    assert "name the MODEL" in rehearse("-tp", 8)[1]["error"]
    assert "cannot read" in rehearse(tmp_path)[1]["error"]
    (tmp_path / "config.json").write_text("{")
    status, text = rehearse(tmp_path, as_json=False)
    assert status == 1
    assert "config.json is not valid JSON" in text


@pytest.mark.parametrize(
    "text", [None, "", "tensor-parallel-size: [8", "- 8"], ids=["missing", "empty", "broken", "list"]
)
def test_a_bad_config_file_is_named(rehearse, tmp_path, text):
    if text is not None:
        (tmp_path / "serve.yaml").write_text(text)
    status, report = rehearse(checkpoint("k2-int4", tmp_path), "--config", tmp_path / "serve.yaml")
    assert (status, report["outcome"]) == (1, "does not start")
    assert report["error"].startswith(f"PluginError: --config {tmp_path}/serve.yaml")


@pytest.mark.parametrize(
    ("line", "warnings"), [("enable-prefix-caching: false", 1), ("no-enable-prefix-caching: true", 0)]
)
def test_a_switch_that_vllm_ignores_in_a_config_file_is_a_warning(rehearse, tmp_path, line, warnings):
    (tmp_path / "serve.yaml").write_text(f"tensor-parallel-size: 8\nenforce-eager: false\n{line}\n")
    status, report = rehearse(checkpoint("k2-int4", tmp_path), "--config", tmp_path / "serve.yaml")
    assert (status, report["outcome"]) == (0, "starts")
    assert [one.split()[-2] for one in report["warnings"] if "ignores" in one] == [
        "`no-enable-prefix-caching:"
    ] * warnings


@pytest.mark.parametrize(
    ("error", "is_unsure"),
    [
        (RuntimeError("Found no NVIDIA driver on your system"), True),
        (OSError("libcuda.so.1: cannot open shared object file"), True),
        (KeyError("eagle"), True),
        (ValueError("this feature is not supported"), False),
    ],
    ids=str,
)
def test_vllm_is_blamed_only_for_what_it_would_refuse_on_a_gpu(error, is_unsure):
    assert (fix_for(error) == UNSURE) == is_unsure


def _sockets():
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # That of the listing itself.
            if (target := os.readlink(descriptor)).startswith("socket:"):
                yield target


def _rehearse_watching_sockets(arguments):
    """Python's own are audited. Those that gloo and ZeroMQ open would still be there at the end."""
    used, before = [], set(_sockets())
    events = ("socket.bind", "socket.connect", "socket.getaddrinfo")
    sys.addaudithook(lambda event, details: used.append((event, details[1:])) if event in events else None)
    report = rehearse_in_fork("mi300x", arguments)
    return report.error, [*used, *(set(_sockets()) - before)]


def test_it_opens_no_port(tmp_path):
    flags = "-tp 4 -pp 2 -dp 2 --nnodes 2 --master-addr 127.0.0.1 --kv-offloading-size=1"
    arguments = [str(checkpoint("k2-int4", tmp_path)), *flags.split()]
    assert stage.on_stage("mi300x", _rehearse_watching_sockets, arguments) == (None, [])
