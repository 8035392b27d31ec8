"""What the installed vLLM lacks, for `plan`, which must not wait for vLLM's import."""

import contextlib
import hashlib
import json
import tempfile
from pathlib import Path

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.integration.patches import probes
from vllm_kimi_plugin.integration.patches.names import NAMES
from vllm_kimi_plugin.integration.patches.versions import SUPPORTED, release_of
from vllm_kimi_plugin.processes import python, started
from vllm_kimi_plugin.selection.features import Feature, Gaps
from vllm_kimi_plugin.settings import LOOPBACK, data_folder
from vllm_kimi_plugin.storage import read_text, write_atomically
from vllm_kimi_plugin.tools.children import failure_of
from vllm_kimi_plugin.tuning.profile import installed_versions

FORMAT_VERSION = 1


def _probe_apart() -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="vllm-kimi-") as scratch:
        answer, log = Path(scratch, "answer"), Path(scratch, "log")
        with started(python(probes.__name__, answer), LOOPBACK, log) as child:
            if child.wait():
                raise PluginError(f"the installed vLLM could not be probed: {failure_of(read_text(log))}")
        return dict(json.loads(read_text(answer)))


def installed_gaps() -> Gaps:
    """Return what start-up's probe would find. An untested vLLM is probed once, and the answer is kept."""
    version = installed_versions().get("vllm")
    if version is None or release_of(version) in SUPPORTED:
        return SUPPORTED.get(release_of(str(version)), {})
    key = hashlib.sha256(repr((FORMAT_VERSION, version, NAMES)).encode()).hexdigest()[:16]
    path = data_folder() / "probes" / f"{key}.json"
    # The file only saves time, so one that cannot be read or written costs no more than that.
    with contextlib.suppress(PluginError, OSError, ValueError, LookupError, TypeError, AttributeError):
        return {Feature[name]: cause for name, cause in json.loads(read_text(path))["gaps"].items()}
    gaps = _probe_apart()
    with contextlib.suppress(PluginError):
        write_atomically(path, json.dumps({"version": FORMAT_VERSION, "vllm": version, "gaps": gaps}))
    return {Feature[name]: cause for name, cause in gaps.items()}
