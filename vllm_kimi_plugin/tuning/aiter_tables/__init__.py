"""AITER's tables of tuned FP8 GEMMs.

`table` reads and writes the CSV format, and `installed` finds AITER's own files. `merge` joins those with the
rows that the user has imported and the predicted rows that ship here.
"""
