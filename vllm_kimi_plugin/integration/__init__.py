"""The plugin inside vLLM.

`patches` hooks it in. `preflight` works out the `pending` changes that concern the whole engine, such as its
`attention`, and may `measure` kernels first. In each worker, the `configs` pass every quantized layer to `takeover`,
which gets its description from `describe`, asks vLLM (`asking`) and the selector, has the kernels `verified` on all
`ranks`, and builds one of the `methods`. `loading` checks the weights as they arrive. `decisions` reports the choices,
and `state` holds all that is remembered.
"""
