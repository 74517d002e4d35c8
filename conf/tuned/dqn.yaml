# From RL Baselines3 Zoo 2.9.2 (MIT licence), under its ids. docs/recipes.md has the format.

# Each step brings a gradient step and is slow, so save and evaluate after fewer steps.
always:
  checkpoint: {every: 25_000}
  eval: {every: 50_000}

atari:
  total_timesteps: 10_000_000
  eval: {every: 250_000}
  algo:
    buffer_size: 100_000
    learning_starts: 100_000
    target_update_interval: 1000
    exploration_final_eps: 0.01

CartPole-v1:
  total_timesteps: 50_000
  eval: {every: 5000} # the score swings widely, so evaluate often to catch a good policy
  algo:
    learning_rate: 0.0023
    batch_size: 64
    buffer_size: 100_000
    learning_starts: 1000
    target_update_interval: 10
    train_freq: 256
    gradient_steps: 128
    exploration_fraction: 0.16
    exploration_final_eps: 0.04
    policy_kwargs: {net_arch: [256, 256]}

MountainCar-v0:
  total_timesteps: 120_000
  algo:
    learning_rate: 0.004
    batch_size: 128
    buffer_size: 10_000
    learning_starts: 1000
    gamma: 0.98
    target_update_interval: 600
    train_freq: 16
    gradient_steps: 8
    exploration_fraction: 0.2
    exploration_final_eps: 0.07
    policy_kwargs: {net_arch: [256, 256]}

LunarLander-v3, Acrobot-v1:
  total_timesteps: 100_000
  algo:
    learning_rate: 0.00063
    batch_size: 128
    buffer_size: 50_000
    learning_starts: 0
    target_update_interval: 250
    gradient_steps: -1
    exploration_fraction: 0.12
    exploration_final_eps: 0.1
    policy_kwargs: {net_arch: [256, 256]}
