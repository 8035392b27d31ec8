"""AITER's tables of tuned FP8 GEMMs.

`table` reads and writes the CSV format, `installed` finds AITER's own files, and `imports` keeps the user's rows.
`merge` joins those with the predicted rows that ship here, for the GEMMs that `shapes` lists.
"""
