"""vLLM's quantization methods for each backend."""
