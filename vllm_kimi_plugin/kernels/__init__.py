"""Triton kernels and their torch reference. They need no vLLM.

`pack` stores a weight in the order that a `layout` describes, with its `scales`. `linear` and `moe` are the two layers,
and both multiply with `gemm`, in the tiles of a `config`. A `schedule` has a config for each batch size. `launch` makes
calls cheap, `hopper` repairs sm90's machine code, and `selfcheck` holds all of it to the `reference`.
"""

REVISION = 4
"""Raise it with any change that voids measurements of tile configs."""
