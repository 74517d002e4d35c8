"""Curves, statistics, plots and reports."""
