"""The parts that every GEMM kernel is made of.

`mainloop` walks over K. Each `step` loads packed weights and hands them to one of the two readers, `unpack_exact` or
`unpack_fp8`, which build on `lookup`, `permute` and `intrinsics`. `operand` prepares the activations before a GEMM,
and `sum_parts` adds its splits afterwards. `arguments` has what all kernels are launched with.
"""
