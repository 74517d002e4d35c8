# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry atari.
total_timesteps: 10_000_000
eval:
  every: 250_000
algo:
  buffer_size: 100_000
  learning_starts: 100_000
  target_update_interval: 1000
  exploration_final_eps: 0.01
