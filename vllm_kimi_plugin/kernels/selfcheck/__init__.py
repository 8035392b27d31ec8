"""Run the kernels against their reference on the real device.

`layers` checks a whole schedule on random weights. `trial` and `batched` check one call within the error `bounds`,
and `routing` checks the routing exactly. `variants` gives the token counts that reach every compiled kernel.
"""
