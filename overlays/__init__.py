"""Fixes for faults in vLLM, one in each file, applied in memory."""
