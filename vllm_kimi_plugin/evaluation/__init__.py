"""What each backend costs in accuracy."""
