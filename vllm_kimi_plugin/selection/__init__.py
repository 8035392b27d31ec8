"""Choose the backend of each layer, and say why. These are pure functions, so every rank gets the same answer.

`backend` applies the rules to a layer and a deployment from `request`. It draws on `stock` for what vLLM would run,
on `obstacles` and `precision` for what is ruled out, and on `measured` for timings. `attention` and `aiter` choose for
the whole engine, with sizes from `memory`, and `combinations` rules out what vLLM cannot run. `features` names what a
vLLM may lack. `downgrades` words the warning for a slow kernel, and `gauges` defines how a server reports its choices.
"""
