"""`compare` with the real `vllm serve`, `vllm bench` and `lm-eval`, in the dry run."""

import json
import subprocess
import sys
import time

import psutil
import pytest
import torch
from transformers import AutoTokenizer

from tests.helpers.engine.checkpoints import changed, wrap_as_k25
from tests.helpers.engine.engines import backends, settings_for
from vllm_kimi_plugin.cli.main import main
from vllm_kimi_plugin.tools.compare import probes
from vllm_kimi_plugin.tools.compare.run import run_side

TEMPLATE = """{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}
{% for part in message.content %}{{ part.text if part.type == 'text' else '<|media_pad|>' }}{% endfor %}
{% endif %}{% endfor %}"""
LOAD = ("--input-len=16", "--output-len=3")


@pytest.fixture(autouse=True)
def _dry_run(monkeypatch, tmp_path):
    variables = settings_for(kernels="reference", VLLM_WORKER_MULTIPROC_METHOD="fork", HF_HUB_OFFLINE="1")
    for name, value in {**variables, "HF_DATASETS_CACHE": str(tmp_path / "datasets")}.items():
        monkeypatch.setenv(name, value)


def chat_model(tiny, folder, wrap=lambda _config, _tensors: None):
    def change(config, tensors):
        config["max_position_embeddings"] = 4096
        wrap(config, tensors)

    changed(tiny("nvfp4-w4a4").folder, folder, change)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def local_task(checkpoint, folder):
    """Eight questions. For six, the right answer is the token that transformers would write."""
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
    with (folder / "questions.jsonl").open("w") as file:
        for index in range(8):
            question = f"What is {index} and {index}?"
            token = checkpoint.model(torch.tensor([tokenizer.encode(question)])).logits[0, -1].argmax()
            answer = tokenizer.decode(token).replace("\ufffd", "")  # vLLM holds back a part of a character.
            print(json.dumps({"q": question, "a": answer if index < 6 else "never"}), file=file)
    task = {
        "task": "sums", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": file.name}},
        "test_split": "test", "output_type": "generate_until", "doc_to_text": "q", "doc_to_target": "a",
        "generation_kwargs": {"max_gen_toks": 1, "until": ["Question"]},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }  # fmt: skip
    (folder / "sums.yaml").write_text(json.dumps(task))
    return folder / "sums.yaml"


def compare(capsys, output, *arguments):
    status = main(["compare", f"--output={output}", *map(str, arguments)])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    assert not [child for child in psutil.Process().children() if "serve" in child.cmdline()]
    return printed


@pytest.fixture
def command(tiny, tmp_path, monkeypatch):
    """All of it but the levels of load."""
    monkeypatch.setattr(probes, "_PLACES", ("library",))  # Each fact takes a long prefill.
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:0")  # No client may go through it.
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    return [
        *LOAD, "--task", local_task(tiny("nvfp4-w4a4"), tmp_path), "--", chat_model(tiny, tmp_path / "a model"),
        "--dtype=float32", "--api-key", "hush", "--host=127.0.0.2", "--served-model-name=other",
        "--enable-auto-tool-choice", "--tool-call-parser=hermes", "--override-generation-config.max_new_tokens=4",
    ]  # fmt: skip


def check_side(side, backend, loads):
    assert {choice[2] for choice in backends(side["server"]["gauges"]["choice"])} == {backend}
    assert side["server"]["kv_cache_tokens"] > side["server"]["max_model_len"] == 4096
    assert [(row["users"], row["completed"], row["failed"]) for row in side["text"]] == loads
    assert [answer["prompt_tokens"] > 2048 for answer in side["recall"]] == [True]
    assert [answer["right"] for answer in side["tools"]] == [False] * 5
    assert all("takes no image" in reason for name, reason in side["skipped"].items() if name.startswith("images"))
    assert len(side["skipped"]) + len(side["agents"]) == 2 * len(loads)


def test_every_step_on_the_baseline_is_kept_after_ctrl_c(command, tmp_path, monkeypatch):
    def only_the_baseline(name, *arguments):
        if name == "plugin":
            raise KeyboardInterrupt
        run_side(name, *arguments)

    monkeypatch.setattr("vllm_kimi_plugin.tools.compare.sides.run_side", only_the_baseline)
    output = tmp_path / "out"
    assert main(["compare", f"--output={output}", "--users=2", *map(str, command)]) == 130
    report = json.loads((output / "report.json").read_text())
    check_side(report["baseline"], "stock", [(2, 8, 0)])
    assert [(row["baseline"], row["plugin"]) for row in report["accuracy"]] == [({"right": 6, "total": 8}, None)]
    assert not [path for path in output.iterdir() if "hush" in path.read_text()]
    assert "lower --cached-len" in report["baseline"]["skipped"]["agents 32768+16+3 x 2"]
    assert "a dry run's times mean nothing" in report["verdict"]["sentence"]
    assert "Its times and KV capacity mean nothing" in (output / "report.html").read_text()


@pytest.mark.slow
def test_end_to_end(command, tmp_path, capsys):
    output, arguments = tmp_path / "out", ["--users", 1, 4, "--cached-len=256", *command]
    report = json.loads(compare(capsys, output, "--json", *arguments).out)
    for name, backend in (("baseline", "stock"), ("plugin", "adaptive")):
        check_side(report[name], backend, [(1, 8, 0), (4, 16, 0)])
        assert [(row["completed"], row["failed"]) for row in report[name]["agents"]] == [(8, 0), (16, 0)]
    [accuracy] = report["accuracy"]
    assert accuracy["baseline"] == {"right": 6, "total": 8}
    assert accuracy["recovery_interval"][0] < accuracy["recovery"] == accuracy["plugin"]["right"] / 6
    assert report["setup"]["baseline"]["variables"]["VLLM_ROCM_USE_AITER"] == "1"
    assert report == json.loads((output / "report.json").read_text())
    assert not [finding for finding in report["findings"] if "throughput" in finding]
    assert not [path for path in output.iterdir() if "hush" in path.read_text()]

    again = compare(capsys, output, *arguments)
    assert "starting vllm serve" not in again.err
    for text in (again.out, (output / "report.html").read_text(), report["warnings"][0]):
        assert "Its times and KV capacity mean nothing" in " ".join(text.split())


@pytest.mark.slow
def test_a_vision_model_gets_images_too(tiny, tmp_path, capsys):
    model = chat_model(tiny, tmp_path / "model", wrap_as_k25)
    tokenizer = AutoTokenizer.from_pretrained(tiny("nvfp4-w4a4").folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|media_pad|>"]})
    tokenizer.save_pretrained(model)
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["vocab_size"], config["media_placeholder_token_id"] = 320, 256
    config["use_unified_vision_chunk"] = True  # As in the published config. Without it, vLLM takes no image.
    (model / "config.json").write_text(json.dumps(config))
    arguments = ["--json", "--users=2", *LOAD, "--task=none", "--", model]
    arguments += ["--dtype=float32", "--load-format=dummy", "--max-model-len=512"]
    report = json.loads(compare(capsys, tmp_path / "out", *arguments).out)
    for side in (report["baseline"], report["plugin"]):
        assert [(row["completed"], row["failed"]) for row in side["text"] + side["images"]] == [(8, 0)] * 2


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_the_server_ends_with_it(tiny, tmp_path, ending):
    command = [sys.executable, "-m", "vllm_kimi_plugin.cli.main", "compare", f"--output={tmp_path}", "--"]
    with subprocess.Popen([*command, tiny("int4").folder]) as process:
        servers = []
        while not servers and process.poll() is None:
            time.sleep(0.1)
            servers = [child for child in psutil.Process(process.pid).children() if "--host" in child.cmdline()]
        getattr(process, ending)()
    try:
        # An orphan stays a zombie where nothing reaps it.
        for _ in range(600):
            if not servers[0].is_running() or servers[0].status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.1)
        else:
            servers[0].kill()
            pytest.fail("the server outlived compare")
    except psutil.NoSuchProcess:
        pass
    assert (tmp_path / "report.html").exists() == (ending == "terminate")
