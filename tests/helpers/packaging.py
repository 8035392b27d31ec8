"""The folders that the wheel is built from."""

SOURCES = {"vllm_kimi_plugin": "", "overlays": "overlays", "tuning_tables": "tuning_tables"}
