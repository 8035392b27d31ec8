"""The work of `vllm-kimi tables`.

`shapes` lists a model's GEMMs, and `coverage` finds and tunes those that AITER's tables lack. `imports` keeps measured
rows, and `predict` makes the tables that ship.
"""
