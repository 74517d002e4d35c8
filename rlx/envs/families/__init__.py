"""How each family of environments is built and rendered."""
