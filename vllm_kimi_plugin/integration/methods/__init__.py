"""The quantization methods that a layer can get.

`build` makes the one that was chosen. `linear` and `moe` run the plugin's kernels, the latter through `experts`.
`fp8_linear` and `fp8_moe` convert the weights for vLLM's FP8 kernels, and `steering` changes vLLM's own choice.
"""
