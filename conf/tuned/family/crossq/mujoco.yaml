# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Ant-v4.
total_timesteps: 5_000_000
algo:
  learning_starts: 5000
  policy_kwargs:
    net_arch: '${oc.create:{pi: [256, 256], qf: [2048, 2048]}}' # built late, so that any value can replace it
