"""Scoring and filming a policy."""
