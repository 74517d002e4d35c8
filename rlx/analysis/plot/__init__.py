"""`rlx plot`: `chart` decides what a plot shows, and `figure` or `terminal` draws it."""
