"""Start vLLM's GPU engine as far as it goes without a GPU or weights.

process.py is the way in. The other modules run in its child, and most import vLLM, which they may do only
after platform.py has had its turn.
"""
