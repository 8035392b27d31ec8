"""The work of `vllm-kimi tables`.

`coverage` finds and tunes the GEMMs that AITER's tables lack, and `predict` makes the tables that ship.
"""
