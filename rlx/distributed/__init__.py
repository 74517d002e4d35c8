"""The strategies by which ranks share gradients and statistics."""
