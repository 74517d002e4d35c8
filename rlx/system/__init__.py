"""Clocks, signals and child processes."""
