# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Pendulum-v1.
n_envs: 8
normalize:
  obs: true
  reward: true
algo:
  n_steps: 8
  gae_lambda: 0.9
  vf_coef: 0.4
  gamma: 0.9
  learning_rate: lin_7e-4
  use_sde: true
  policy_kwargs:
    log_std_init: -2
    ortho_init: false
