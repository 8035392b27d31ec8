"""Receive a checkpoint's tensors, and check them.

`parameters` creates them, and `watch` sees each arrive, with `zeros` for empty experts. After the conversion,
`spot_check` and `linear_check` run layers against the checkpoint, `exact_layers` keeps those exact that FP8 would
distort, and `ledger` reports what the conversion cost. `updates` sees that later weights arrive whole.
"""
