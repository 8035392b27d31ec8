"""The ways in which quantizers store a number format in a checkpoint.

Each quantizer has a module that turns its config into a `Dialect`. `lookup` finds the module for a checkpoint, and
`read` turns a dialect's tensors into a `QuantizedWeight`, once they have passed the `checks`.
"""
