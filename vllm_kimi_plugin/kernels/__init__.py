"""Triton kernels that keep weights 4-bit. Needs torch and Triton only."""
