"""The training loop of one rank, with its checkpoints, hooks and loggers."""
