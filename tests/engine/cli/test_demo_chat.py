"""`demo --chat`. Only the slow tests download and serve the trained model."""

import contextlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

from vllm_kimi_plugin.cli.main import main
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.number_format import E2M1_VALUES
from vllm_kimi_plugin.tools.demo import granite
from vllm_kimi_plugin.tools.demo.chat import MOST_QUESTION_TOKENS, chat
from vllm_kimi_plugin.tools.demo.checkpoint import save_byte_tokenizer
from vllm_kimi_plugin.tools.demo.quantize import compress, compress_quickly, scheme_for
from vllm_kimi_plugin.tools.server import HOST, Server

QUESTION = "What is the capital of France?"
BLOCK = "model.layers.0.block_sparse_moe"
METRICS = """\
vllm_kimi_choice{kind="MoE experts",format="int4",backend="adaptive",kernel="ours",why="named"} 1
vllm_kimi_fp8_from_tokens{kind="MoE experts",format="int4",backend="adaptive"} 65
"""


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    """The hub has a Granite with two tiny experts. Lists the files that were asked for."""
    hub, names = tmp_path / "hub", []
    save_byte_tokenizer(hub)
    shapes = {"input_linear": (2, 64, 32), "output_linear": (2, 32, 32), "router.layer": (2, 32)}
    tensors = {f"{BLOCK}.{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    save_file(tensors, hub / "model.safetensors")

    def download(_repository, name):
        names.append(name)
        if not (hub / name).exists():
            (hub / name).write_text("{}")
        return hub / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return names


def piece(text, finish_reason=None):
    return json.dumps({"choices": [{"delta": {"content": text}, "finish_reason": finish_reason}]})


def ending(prompt_tokens):
    return [json.dumps({"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 2}}), "[DONE]"]


@contextlib.contextmanager
def scripted_server(events, log_path):
    class Handler(BaseHTTPRequestHandler):
        def answer(self, pieces):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()
            for text in pieces:
                self.wfile.write(text.encode())

        def do_GET(self):
            self.answer([METRICS])

        def do_POST(self):
            self.answer(f"data: {event}\n\n" for event in events)

    log_path.write_text("RuntimeError: out of memory")
    with HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield Server(None, f"http://{HOST}:{server.server_port}", log_path)
        finally:
            server.shutdown()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["int4", "mxfp4", "mxfp8", "nvfp4", "nvfp4-w4a4"])
def test_quick_packing_gives_the_librarys_bytes(name, dtype):
    weight = torch.randn(64, 128, generator=torch.Generator().manual_seed(0))
    values = torch.tensor(E2M1_VALUES)
    ties = torch.cat([values, (values + values.roll(1)) / 2]).repeat(4)
    weight[0], weight[1], weight[2], weight[3] = ties, ties.nextafter(ties * 2), 0, weight[3] * 1e-30
    expected, found = (pack(weight.to(dtype), scheme_for(name)) for pack in (compress, compress_quickly))
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert found[key].dtype == tensor.dtype
        assert torch.equal(found[key].view(torch.uint8), tensor.view(torch.uint8)), key


@pytest.mark.parametrize(
    ("question", "cause"),
    [("", "is empty"), (" \n", "is empty"), ("caf\udce9", "UTF-8"), ("?" * (MOST_QUESTION_TOKENS + 1), "513 tokens")],
    ids=["empty", "blank", "not text", "long"],
)
def test_a_bad_question_is_refused_before_the_weights_are_downloaded(cli, downloads, question, cause):
    assert cause in cli("demo", "--chat", question, fails=True)
    assert set(downloads) <= {granite.TOKENIZER}


def test_a_failed_download(cli, monkeypatch):
    def download(*_arguments):
        raise LocalEntryNotFoundError("No connection.\nNothing is cached.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    error = cli("demo", "--chat", QUESTION, fails=True)
    assert f"cannot download tokenizer.json of {granite.MODEL}" in error
    assert "No connection" in error


def test_a_damaged_download(downloads, tmp_path):
    (tmp_path / "hub" / "model.safetensors").write_text("half")
    with pytest.raises(PluginError, match=r"cannot quantize .*hub/model\.safetensors"):
        granite.quantize_once("int4")


def test_an_interrupted_run_leaves_no_checkpoint_and_a_killed_one_no_litter(downloads):
    def interrupt(names):
        yield names[0]
        raise KeyboardInterrupt

    folder = granite.cached_folder("int4")
    with pytest.raises(KeyboardInterrupt):
        granite.quantize_once("int4", interrupt)
    assert [path for path in folder.parent.iterdir() if path.is_dir()] == []

    left = folder.with_name(f".{folder.name}.partial")
    left.mkdir()
    (left / "half.safetensors").touch()
    assert granite.quantize_once("int4") == folder
    assert [path.name for path in folder.parent.rglob("*.safetensors")] == ["model.safetensors"]
    assert f"{BLOCK}.experts.1.up_proj.weight_packed" in load_file(folder / "model.safetensors")


def test_two_runs_at_once_quantize_once(downloads, monkeypatch):
    both_found_nothing, locked = threading.Barrier(2, timeout=60), granite.locked

    def lock_together(path):
        both_found_nothing.wait()
        return locked(path)

    monkeypatch.setattr(granite, "locked", lock_together)
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(granite.quantize_once, ["mxfp4"] * 2)) == {granite.cached_folder("mxfp4")}
    assert downloads.count("model.safetensors") == 1


def test_each_piece_is_shown_before_the_next_is_sent(tmp_path):
    shown, was_shown = [], threading.Event()

    def events():
        yield piece("Par")
        assert was_shown.wait(60)
        yield from [piece("is.", "stop"), *ending(70)]

    with scripted_server(events(), tmp_path / "log") as server:
        reply = chat(server, QUESTION, lambda text: (shown.append(text), was_shown.set()))
    assert (shown, reply.answer) == (["Par", "is."], "Paris.")


@pytest.mark.parametrize("last", [[], [json.dumps({"error": {"message": "the engine died"}}), "[DONE]"]])
def test_an_answer_that_breaks_off_is_an_error(tmp_path, last):
    with scripted_server([piece("Par"), *last], tmp_path / "log") as server, pytest.raises(PluginError) as raised:
        chat(server, QUESTION, print)
    assert "out of memory" in str(raised.value)


@pytest.mark.parametrize(
    ("flags", "prompt", "kernels", "words"),
    [
        ([], 64, "reference", ["with the torch reference", "prompt's 64 tokens exactly"]),
        (["--kernels=emulator"], 65, "emulator", ["on our emulator", "prompt's 65 tokens in FP8"]),
    ],
)
def test_it_says_what_computed_the_answer(downloads, monkeypatch, tmp_path, capsys, flags, prompt, kernels, words):
    def serve(folder, _arguments, environment):
        assert folder == granite.cached_folder("int4")
        assert (environment["VLLM_KIMI_BACKEND"], environment["VLLM_KIMI_DRY_RUN_KERNELS"]) == ("adaptive", kernels)
        return scripted_server([piece("Par"), piece("is", "length"), *ending(prompt)], tmp_path / "log")

    monkeypatch.setattr("vllm_kimi_plugin.tools.demo.trained.serve", serve)
    command = ["demo", "--chat", QUESTION, "--format=int4", *flags]
    assert main(command) == 0
    out = capsys.readouterr().out
    assert out.startswith("Paris\n\nThe answer was cut off")
    assert [word for word in [*words, "backend=adaptive"] if word not in out] == []

    downloads.clear()
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["answer"], report["kernels"], report["fp8_from_tokens"]) == ("Paris", kernels, {"MoE experts": 65})
    assert downloads == []


@pytest.mark.slow
def test_granite_answers():
    """integration/test_granite.py asks it in each format. Quantizing here would leave gigabytes in this process."""
    program = Path(sys.executable).with_name("vllm-kimi")
    report = json.loads(subprocess.check_output([program, "demo", "--chat", QUESTION, "--json"]))
    assert "Paris" in report["answer"]
    assert [(layer["format"], layer["backend"]) for layer in report["layers"]] == [("nvfp4", "adaptive")]
    assert list(report["fp8_from_tokens"]) == ["MoE experts"]
