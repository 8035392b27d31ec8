"""What a model is made of, from its config alone. Needs neither torch nor vLLM."""
