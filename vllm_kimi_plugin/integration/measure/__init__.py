"""Time the candidate kernels once, at a server's first start.

`first_start` decides whether to measure, and `race_process` does it in a child. `stock_peers` builds vLLM's own
kernels as contenders, for `bench` and `tune` too.
"""
