"""The work of `vllm-kimi demo`.

`tiny` serves a random `checkpoint` and has `compare` hold it to transformers. `trained` serves `granite` for a `chat`.
Both `quantize` with compressed-tensors, and run in the `place` that this machine allows.
"""
