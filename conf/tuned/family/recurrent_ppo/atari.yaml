# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry atari.
n_envs: 8
total_timesteps: 10_000_000
env:
  terminal_on_life_loss: false
algo:
  n_epochs: 4
  batch_size: 256
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01
  policy_kwargs:
    enable_critic_lstm: false
    lstm_hidden_size: 128
