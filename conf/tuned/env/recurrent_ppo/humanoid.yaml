# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Humanoid-v4.
total_timesteps: 10_000_000
algo:
  batch_size: 256
  n_steps: 512
  gamma: 0.95
  learning_rate: 3.56987e-05
  ent_coef: 0.00238306
  clip_range: 0.3
  n_epochs: 5
  gae_lambda: 0.9
  max_grad_norm: 2
  vf_coef: 0.431892
  policy_kwargs:
    log_std_init: -2
    ortho_init: false
    activation_fn: ReLU
    net_arch: '${oc.create:{pi: [256, 256], vf: [256, 256]}}' # built late, so that any value can replace it
