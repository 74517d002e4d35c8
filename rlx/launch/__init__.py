"""Starting a run: on this machine, under SLURM or under torchrun."""
