"""Joining ranks and exchanging gradients."""
