"""Tuning tables for AITER's GEMMs. Needs neither AITER nor a GPU."""
