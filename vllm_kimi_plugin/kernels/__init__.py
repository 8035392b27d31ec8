"""Triton kernels with their torch references. They need no vLLM."""

REVISION = 4
"""Raise it with any change that voids measurements of tile configs."""
