"""The `vllm-kimi` command line.

`main` dispatches to one module for each command, which parses its arguments, calls `tools` and prints the result.
"""
