"""Which backend runs each layer, and why. Pure functions, so every rank gets the same answer."""
