"""Building SB3 models, stepping them and copying their state."""
