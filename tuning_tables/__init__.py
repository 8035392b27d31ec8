"""Data: measured tile configs, and tables for AITER."""
