"""rlx's own replay and rollout buffers, and saving a replay buffer."""
