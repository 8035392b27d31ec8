"""Write figures for people."""

NONE = "-"
Z_95 = 1.96
"""A 95% interval reaches this many standard errors to each side."""


def number(value: float | None) -> str:
    """Return a figure with three digits, or all of those before the point."""
    if value is None:
        return NONE
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    """Return "1 user" or "1,000 users"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
