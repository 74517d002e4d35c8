# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Pendulum-v1.
total_timesteps: 2_000_000
algo:
  policy: MlpPolicy
  learning_rate: 0.018
  n_delta: 4
  n_top: 1
  delta_std: 0.1
  zero_policy: false
  policy_kwargs:
    net_arch: ${oc.create:[16]} # built late, so that any value can replace it
normalize:
  obs: true
