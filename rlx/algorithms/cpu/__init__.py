"""The fast paths: agents that do SB3's mathematics in NumPy and C. See docs/performance.md."""
