"""The plugin inside vLLM: its hooks, quantization configs, methods and load checks."""
