"""vLLM's quantization configs, subclassed and registered again under their own names."""
