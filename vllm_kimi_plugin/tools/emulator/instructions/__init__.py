"""What each AMD instruction does, with one module for each class of instruction.

`operations` has the arithmetic that `vector` and `scalar` apply to their operands.
"""
