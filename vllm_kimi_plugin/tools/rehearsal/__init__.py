"""Start vLLM's GPU engine as far as it goes without a GPU or weights.

`process` is the way in, and returns a `report`. `estimator` calls it for each layout that `plan` tries. The other
modules run in its child, and most import vLLM, which they may do only after `platform` has pretended a GPU.

`libraries`, `tensors` and `cluster` stand in for the compiled libraries, the GPU's memory and the other ranks. `run`
leads one rehearsal: `checkpoint` and `command` make the config, `engine` and `worker` build the model, `layers` reads
back what was built, and `fixes` says what to do about an error.
"""
