"""Scoring a policy, and recording videos of it."""
