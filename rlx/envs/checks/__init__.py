"""Checking that an environment keeps to Gymnasium's API and to its own spaces."""
