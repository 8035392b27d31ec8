"""Time layers on a GPU, without vLLM.

A `problem` is a random layer. `race` checks and times one contender on it with the `clock`, and `turns` interleaves
several. `first_race` is the short race of a first start, whose kernels `precompile` builds on all cores.
"""
