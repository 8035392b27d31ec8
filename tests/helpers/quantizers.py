"""Run the quantization tools, each in an interpreter of its own that a variable names."""

import os
import subprocess

import pytest


def run_tool(tool, *arguments, folder):
    """Skip the test unless KIMI_<TOOL>_PYTHON is set."""
    variable = f"KIMI_{tool.upper()}_PYTHON"
    python = os.environ.get(variable) or pytest.skip(f"set {variable}")
    # The tool's own kernels must not go to Triton's interpreter.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([python, *arguments], cwd=folder, env=environment, check=True)
