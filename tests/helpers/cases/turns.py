"""How the interpreter and the emulator share the cases, so that a default run has each case once on every GPU."""

_SLOW_TO_EMULATE = ("batches_with_other_configs", "covers_the_batched_format", "in_groups_of_")


def is_emulated_by_default(name, arch):
    """Each case compiles its own kernels, so it gets one architecture. gfx950 differs most in MXFP4."""
    return arch == ("gfx950" if "mxfp4" in name else "gfx942") and not any(part in name for part in _SLOW_TO_EMULATE)
