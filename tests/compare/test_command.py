import pytest

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.selection.aiter import SITU_ACTIVATIONS
from vllm_kimi_plugin.selection.request import AITER
from vllm_kimi_plugin.tools.compare.command import Command, make_sides
from vllm_kimi_plugin.tools.compare.load import Load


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
