import pytest

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.settings import CHOICES, Settings, cache_folder, data_folder, read_settings


def test_case_spaces_and_underscores_do_not_matter():
    environ = {"VLLM_KIMI_BACKEND": " FP8_Compute\n", "VLLM_KIMI_DRY_RUN": "MI300X"}
    assert read_settings(environ) == Settings(backend="fp8-compute", dry_run="mi300x")


def test_empty_is_unset():
    assert read_settings(dict.fromkeys(CHOICES, " ")) == Settings()


@pytest.mark.parametrize("name", CHOICES)
def test_a_wrong_value_lists_the_right_ones(name):
    with pytest.raises(PluginError, match=f"{name}='w4a4' is not valid. Use one of: {', '.join(CHOICES[name])}"):
        read_settings({name: "w4a4"})


def test_the_nvfp4_variable_wins_for_nvfp4_only():
    settings = read_settings({"VLLM_KIMI_BACKEND": "w4a8", "VLLM_NVFP4_GEMM_BACKEND": "auto"})
    assert settings.request_for("nvfp4") == ("VLLM_NVFP4_GEMM_BACKEND", "auto")
    assert settings.request_for("int4") == ("VLLM_KIMI_BACKEND", "w4a8")


def test_a_path_in_the_home_of_nobody():
    with pytest.raises(PluginError, match="cannot expand ~no-such-user/x"):
        data_folder({"VLLM_KIMI_DATA_DIR": "~no-such-user/x"})


def test_the_folders_of_a_user_without_a_home(monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", lambda user: {}[user])
    assert data_folder({"VLLM_KIMI_DATA_DIR": "/data"}).as_posix() == "/data"
    assert (data_folder({}).name, cache_folder({}).name) == ("vllm-kimi", "kimi")
