"""The work of `vllm-kimi bench --static`, which needs no GPU.

`static` reports on each GEMM from its `disassembly`, with `load_queue` for AMD's waits. `layer_report` covers a whole
layer, with `padding`. `executed` counts instructions on the emulator, beside vLLM's kernel in `stock_int4`.
"""
