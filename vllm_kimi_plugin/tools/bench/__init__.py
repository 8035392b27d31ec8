"""The work of `vllm-kimi bench` and `tune` on a GPU.

`sweep` runs the cases of `benchmark`, and `tune` runs `tile_search` for each layer of a model. Both race against
`peers`, which are vLLM's kernels, or `humming` alone where vLLM is missing. `other_peers` adds those that only `bench`
times. `workloads` lists the layers that are timed, and that the default tile configs are held to.
"""
