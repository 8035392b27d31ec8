"""Record a layer's kernel launches once, and replay them with little Python.

Layers launch through `steps`. `replay` records those steps, `workspace` places their scratch in one allocation, and
`per_batch` marks what shrinks with a batch. `offline` compiles recorded launches for a GPU that is not there.
"""
