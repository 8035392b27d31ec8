"""A model's matrices, experts and caches, read from its config without vLLM or torch.

`describe` picks the module of the model's family, which lists its `parts` with a `builder`. `files` finds the config,
and `catalog` has the sizes of the models that the kernels are built for.
"""
