# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry atari.
total_timesteps: 10_000_000
algo:
  learning_starts: 50_000
  exploration_fraction: 0.025
eval:
  every: 250_000
