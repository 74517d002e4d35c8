"""A replay buffer for stacked frames, and saving any replay buffer in pieces."""
