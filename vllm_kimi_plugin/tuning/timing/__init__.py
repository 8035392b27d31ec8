"""Time layers on a GPU. Needs no vLLM."""
