"""Faster subclasses of SB3's algorithms, with the same mathematics. See docs/performance.md."""
