"""A model's matrices, experts and caches, read from its config without vLLM or torch.

`describe` picks the module of the model's family, which lists its `parts` with a `builder`. `files` reads a
checkpoint's JSON files and the headers of its shards.
"""
