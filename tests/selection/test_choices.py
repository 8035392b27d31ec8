import pytest

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.selection.choices import append_choice, read_choices


def test_choices_come_back_whatever_their_text(tmp_path):
    path, choices = tmp_path / "choices", [{"why": 'a (b)\n"c" \u2028'}, {"kernel": "Some (Class)"}]
    assert read_choices(path) == []
    for choice in choices:
        append_choice(path, choice)
    assert read_choices(path) == choices


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(PluginError, match=r"VLLM_KIMI_CHOICES_FILE=.*directory"):
        append_choice(tmp_path, {})
