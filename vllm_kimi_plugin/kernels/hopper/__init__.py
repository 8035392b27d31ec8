"""Give Hopper's GEMMs machine code that is free of a race in ptxas's output.

`assembly` assembles a kernel's PTX again, with one of the `assemblers`. It accepts the result only if `wgmma_hazards`
finds nothing in the listing that `sass` reads.
"""
