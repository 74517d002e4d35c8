"""Clocks, signals, locks, safe writes and child processes."""
