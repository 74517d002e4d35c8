"""Searches: `rlx tune`, and a sweep under `hydra/sweeper=optuna`."""
