"""Saved policies: finding their files, loading them, starting from them and exporting them."""
