"""Comparing configurations over seeds."""
