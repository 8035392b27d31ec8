"""The package's files, and the folders that the wheel is built from."""

from pathlib import Path

import vllm_kimi_plugin

SOURCES = {"vllm_kimi_plugin": "", "overlays": "overlays", "tuning_tables": "tuning_tables"}
PACKAGE = Path(vllm_kimi_plugin.__file__).parent
SOURCE_FILES = [*PACKAGE.rglob("*.py"), *(PACKAGE / "overlays").glob("*.py")]
