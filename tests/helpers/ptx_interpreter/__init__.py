"""An interpreter for the sm90 PTX that Triton emits. It shows results, but neither ptxas's work nor time.

`driver` takes Triton's launches, `program` parses their PTX, and `kernel` runs it, one CTA at a time. `decoder` turns
each instruction into a function, with `arithmetic` for what a thread computes alone and `tensor_cores` for the matrix
instructions, whose layouts are in `matrix`. `registers` and `memory` hold the state, and refuse what is undefined.
"""
