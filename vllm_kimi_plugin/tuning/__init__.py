"""Kernel configs and what they are chosen from."""
