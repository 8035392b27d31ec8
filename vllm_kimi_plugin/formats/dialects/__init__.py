"""How checkpoints name and store the number formats."""
