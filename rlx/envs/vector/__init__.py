"""Stepping several environments together, in this process or in workers."""
