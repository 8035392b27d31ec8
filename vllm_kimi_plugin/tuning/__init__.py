"""Tile configs for the kernels, and the measurements that choose between kernels.

`defaults` computes configs for any layer. `profile` stores what `timing` measures, and `attempts` remembers a first
start that could not measure. `aiter_tables` tunes AITER.
"""
