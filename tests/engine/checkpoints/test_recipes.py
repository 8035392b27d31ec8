"""The recipes of docs/dev/checkpoints.md, as they stand there.

KIMI_LLMCOMPRESSOR_PYTHON and KIMI_QUARK_PYTHON name the interpreters that have those tools.
"""

import re
from pathlib import Path

import pytest
from safetensors.torch import save_file

from tests.helpers.engine.engines import engine
from tests.helpers.quantizers import run_tool
from vllm_kimi_plugin.tools.demo.checkpoint import random_tensors, reference_model

PAGE = (Path(__file__).parents[3] / "docs" / "dev" / "checkpoints.md").read_text()
FORMATS = {
    "llmcompressor": {"W4AFP8": "int4", "FP8_DYNAMIC": "fp8-channel", "NVFP4A16": "nvfp4", "FP8_BLOCK": "fp8-block"},
    "quark": {"int4_fp8": "int4", "ptpc_fp8": "fp8-channel", "nvfp4": "nvfp4"},
}
# In one process, since importing a tool takes longer than all its schemes.
EACH_SCHEME = """
import sys
recipe, *schemes = sys.argv[1:]
for scheme in schemes:
    sys.argv[1:] = "source", scheme, scheme
    exec(recipe)
"""


@pytest.mark.slow
@pytest.mark.parametrize("tool", FORMATS)
def test_what_a_recipe_makes_is_served(tool, tmp_path):
    tensors = random_tensors(tmp_path / "source")
    save_file(tensors, tmp_path / "source" / "model.safetensors", {"format": "pt"})
    recipe = re.search(f"# python with_{tool}.py(?s:.*?)(?=```)", PAGE)[0]
    run_tool(tool, "-c", EACH_SCHEME, recipe, *FORMATS[tool], folder=tmp_path)

    unquantized = reference_model(tensors)
    for scheme, number_format in FORMATS[tool].items():
        assert f"| `{scheme}` |" in PAGE
        with engine(tmp_path / scheme, kernels="reference") as running:
            assert running.ask().gaps(unquantized).median() < (0.1 if "fp8" in number_format else 0.35)
            assert {choice["format"] for choice in running.choices()} == {number_format}
