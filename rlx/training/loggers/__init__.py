"""Sending metrics to trackers."""
