"""Everything that a server on a GPU never imports.

Most subpackages do the work of one command. `dryrun`, `emulator` and `rehearsal` stand in for a GPU, and `analysis`
reads machine code. `server` starts and asks a real `vllm serve`, and `progress` shows that work goes on.
`configs` finds a model's config, `checkpoints` reads its weights for the Python API, and `catalog` has the sizes of the
models and GPUs that the kernels are built for. `children` shares work among processes, and `numbers` writes figures.
`recipes` defines the stock deployment that `plan` and `compare` measure against. `check` does the work of that command,
with `overlay_states` and with `gauges`, which reads what a server chose. `profiles` stores and moves measurements.
"""
