# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Pendulum-v1.
total_timesteps: 20_000
algo:
  policy_delay: 2
  policy_kwargs:
    net_arch: ${oc.create:[256, 256]} # built late, so that any value can replace it
