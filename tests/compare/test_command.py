from collections import Counter

import pytest

from tests.helpers.rehearsal.configs import checkpoint
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import GFX950, NAMED_GPUS
from vllm_kimi_plugin.selection.aiter import SITU_ACTIVATIONS
from vllm_kimi_plugin.selection.request import AITER
from vllm_kimi_plugin.tools.compare import sides
from vllm_kimi_plugin.tools.compare.command import Command, make_sides
from vllm_kimi_plugin.tools.compare.load import Load
from vllm_kimi_plugin.tools.compare.steps import plan_steps
from vllm_kimi_plugin.tools.planner.machine import find_machine


@pytest.mark.parametrize("users_own", [None, "0"])
def test_the_baseline_has_what_the_recipes_switch_on(gpu, users_own, monkeypatch):
    monkeypatch.setenv("VLLM_NVFP4_GEMM_BACKEND", "w4a8")
    monkeypatch.delenv(SITU_ACTIVATIONS, raising=False)
    monkeypatch.setenv(AITER, users_own) if users_own else monkeypatch.delenv(AITER, raising=False)
    sides = make_sides(["M", "-tp", "8"], "--moe-backend 'a b'", gpu.arch, gpu.arch.is_amd)
    baseline, plugin = (side.describe() for side in sides.values())
    assert baseline["variables"].get(AITER) == (users_own or ("1" if gpu.arch.is_amd else None))
    assert (SITU_ACTIVATIONS in baseline["variables"]) == (gpu == NAMED_GPUS["mi355x"])
    assert (baseline["variables"]["VLLM_KIMI_BACKEND"], plugin["variables"].get(AITER)) == ("stock", users_own)
    assert (baseline["variables"]["VLLM_KIMI_AITER_TABLES"], plugin["variables"].get("VLLM_KIMI_AITER_TABLES")) == (
        "off",
        None,
    )
    assert "VLLM_NVFP4_GEMM_BACKEND" in set(plugin["variables"]) - set(baseline["variables"])
    assert baseline["command"] == f"{plugin['command']} --moe-backend 'a b'"


def test_words_stay_as_they_are_but_for_secrets():
    kept = ["--tokenizer", "a b", '--compilation-config={"a": 1}', "--max_model_len", "-1", "--trust_remote_code"]
    command = Command.parse(["vllm", "serve", "M; rm", "--api_key", "hush", "hush2", *kept, "--hf-token=hush3"])
    assert (command.model, list(command.arguments)) == ("M; rm", kept)
    assert command.tokenizer_arguments() == ["--tokenizer=a b", "--trust-remote-code"]
    assert command.variables()["HF_TOKEN"] == "hush3"


def test_a_config_file_counts(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text("tokenizer_mode: slow\ntrust-remote-code: false\n", encoding="utf-8-sig", newline="\r\n")
    assert Command.parse(["M", "--config", str(path)]).tokenizer_arguments() == [
        "--tokenizer=M",
        "--tokenizer-mode=slow",
    ]
    path.write_text("uds: socket\n")
    with pytest.raises(PluginError, match="leave --uds out"):
        Command.parse(["M", "--config", str(path)])


@pytest.mark.parametrize(
    ("options", "words", "cause"),
    [
        ([], ["-tp", "8", "M"], "MODEL first"),
        ([], ["M", "--nnodes=2"], "leave --nnodes out"),
        ([], ["M", "--headless"], "leave --headless out"),
        ([], ["M", "--config", "nowhere.yaml"], "cannot read nowhere.yaml"),
        (["--baseline-flags='"], ["M"], "cannot split"),
        (["--task=nowhere.yaml"], ["M"], "no such file"),
        (["--output-len=1"], ["M"], "at least 2"),
    ],
)
def test_bad_input(cli, monkeypatch, tmp_path, options, words, cause):
    monkeypatch.setenv("VLLM_KIMI_DRY_RUN", "h200")
    assert cause in cli("compare", f"--output={tmp_path}", *options, "--", *words, fails=True, as_json=False)
    assert not list(tmp_path.iterdir())


def test_each_step_has_its_own_prompts():
    loads = [Load(users, 8, 8, images).arguments() for users in (1, 2, 3) for images in (False, True)]
    for flag in ("--seed=", "--extra-body="):
        assert len({word for words in loads for word in words if word.startswith(flag)}) == len(loads)


@pytest.mark.parametrize("images", [False, True])
def test_both_sides_generate_the_same_number_of_tokens(images):
    assert {"--ignore-eos", "--temperature=0", "--random-output-len=9"} <= set(Load(4, 8, 9, images).arguments())


@pytest.mark.parametrize("line", ["optimization-level: 0", "enable-prefix-caching: false", "served-model-name: ''"])
def test_a_zero_in_the_config_file_makes_it_another_server(tmp_path, line):
    def described(text):
        (tmp_path / "serve.yaml").write_text(f"tensor-parallel-size: 8\nheadless: false\n{text}")
        return make_sides(["M", "--config", str(tmp_path / "serve.yaml")], "", GFX950, True)["plugin"].describe()

    assert described(line) != described("")


@pytest.mark.parametrize(
    ("gpu", "model", "flags", "added"),
    [
        ("mi355x", "k2-int4", "-tp 8", "--moe-backend=flydsl -cc.pass_config.fuse_allreduce_rms=false"),
        ("mi355x", "k2-int4", "-tp=8 -ep", ""),
        ("mi355x", "k2-int4", "-tp 8 --moe-backend triton", ""),
        ("mi355x", "k2-int4", '-tp 8 --attention-backend TRITON_MLA -cc {"mode":3}', "--moe-backend=flydsl"),
        ("mi325x", "k2-int4", "-tp 8", ""),
        ("h200", "k3-mxfp4", "--tensor-parallel-size 8", "--moe-backend=marlin --attention-backend=FLASHMLA"),
    ],
)
def test_the_baseline_runs_the_recipes_kernels(tmp_path, monkeypatch, gpu, model, flags, added):
    monkeypatch.setattr(sides, "_machine", lambda _dry_run: find_machine(gpu))
    monkeypatch.setattr(sides, "run_side", lambda *_arguments: None)
    setup = sides.compare_sides(
        [str(checkpoint(model, tmp_path)), *flags.split()], "", [], tmp_path, {"input_len": 8, "output_len": 2}, []
    )["setup"]
    assert setup["baseline"]["command"].removeprefix(setup["plugin"]["command"]).strip() == added


def test_agents_return_to_their_own_contexts():
    from vllm.benchmarks.datasets import get_samples
    from vllm.benchmarks.serve import add_cli_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    add_cli_args(parser := FlexibleArgumentParser())
    arguments = parser.parse_args(["--model=M", *Load(3, 8, 2, cached_len=64).arguments()])
    prompts = [request.prompt.split() for request in get_samples(arguments, NumberWords())]
    assert ({len(prompt) for prompt in prompts}, len(set(map(tuple, prompts)))) == ({72}, 12)
    assert list(Counter(tuple(prompt[:64]) for prompt in prompts).values()) == [4] * 3
    steps = plan_steps([1, 64, 256], 8, 2, None, None, 64)
    assert [step.name for step in steps if step.kind == "agents"] == ["agents 64+8+2 x 1", "agents 64+8+2 x 64"]


class NumberWords:
    """A tokenizer that writes each token as its number."""

    vocab_size = 1000

    def decode(self, tokens):
        return " ".join(map(str, tokens))

    def encode(self, text, **_options):
        return list(map(int, text.split()))
