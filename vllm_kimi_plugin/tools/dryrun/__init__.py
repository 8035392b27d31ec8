"""Run vLLM's real engine on a CPU, with a named GPU's choices.

`environment` and `engine` set it up, and `device` stands in for the GPU. The plugin's kernels run in Triton's
`interpreter`, in the `emulator_process`, or as `reference_kernels`. The other modules replace vLLM's compiled ops.
"""
