import json
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.models.files import find_config


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("is_offline", [False, True])
@pytest.mark.parametrize("error", [EntryNotFoundError, LocalEntryNotFoundError, OSError])
def test_a_hub_that_fails_is_not_taken_to_lack_modelopts_file(tmp_path, monkeypatch, error, is_offline, is_quantized):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}} if is_quantized else {}))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.Mock(side_effect=[str(path), error("no")]))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline)
    if error is EntryNotFoundError or is_offline or is_quantized:
        assert find_config("owner/name") == path
    else:
        with pytest.raises(PluginError, match=r"whether owner/name has a hf_quant_config\.json"):
            find_config("owner/name")
