"""The `vllm-kimi` command. Each module has `add_arguments` and `run`, and imports heavy code inside `run`."""
