"""One run from start to stop."""
