class Fault(Exception):
    """The kernel did something that is undefined on a GPU."""


class Unsupported(Exception):
    """The interpreter does not know this, and will not guess."""
