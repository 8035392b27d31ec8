"""A tiny checkpoint, a real server, and the comparison between them."""
