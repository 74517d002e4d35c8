"""How ranks share gradients and statistics."""
