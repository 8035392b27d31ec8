"""The fused MoE layer.

`layer` runs `routing`, `gate_up` with its `activation`, and `down`, which ends in `scatter`. `short_down` and
`wide_down` replace `down` for a short K. A few tokens skip the routing, with `choices` and `unsorted_down`.
`batched` takes tokens that arrive sorted by expert, and `hidden` shows the values between the GEMMs to a check.
"""
