"""Subclasses of vLLM's quantization configs, one module for each. Importing a module registers its configs.

Each tells which scheme a layer has. `base` then passes the layer to the selector.
"""
