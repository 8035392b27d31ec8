import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.configs import find_config


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Has a config, and answers for any other file with `status` and the headers in `others`."""

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            is_config = self.path.endswith("/config.json")
            self.send_response(200 if is_config else Hub.status)
            found = {"X-Repo-Commit": "0" * 40, "ETag": "1", "Content-Length": len(Hub.config)}
            for header in (found if is_config else Hub.others).items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(Hub.config)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *names: hf_hub_download(*names, **options))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield Hub
        server.shutdown()


@pytest.mark.parametrize("config", [{}, {"quantization_config": {"quant_method": "fp8"}}], ids=["plain", "quantized"])
@pytest.mark.parametrize(("status", "others"), [(404, {"X-Error-Code": "EntryNotFound"}), (404, {}), (400, {})])
def test_a_failure_is_not_taken_for_the_lack_of_modelopts_file(hub, config, status, others):
    hub.config, hub.status, hub.others = json.dumps(config).encode(), status, others
    if status == 404 or config:
        assert json.loads(find_config("owner/name").read_text()) == config
    else:
        with pytest.raises(PluginError, match=r"whether owner/name has a hf_quant_config\.json"):
            find_config("owner/name")
