# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry HalfCheetah-v4.
algo:
  batch_size: 64
  n_steps: 512
  gamma: 0.98
  learning_rate: 2.0633e-05
  ent_coef: 0.000401762
  clip_range: 0.1
  n_epochs: 20
  gae_lambda: 0.92
  max_grad_norm: 0.8
  vf_coef: 0.58096
  policy_kwargs:
    log_std_init: -2
    ortho_init: false
    activation_fn: ReLU
    net_arch: '${oc.create:{pi: [256, 256], vf: [256, 256]}}' # built late, so that any value can replace it
