# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Hopper-v4.
algo:
  batch_size: 32
  n_steps: 512
  gamma: 0.999
  learning_rate: 9.80828e-05
  ent_coef: 0.00229519
  n_epochs: 5
  gae_lambda: 0.99
  max_grad_norm: 0.7
  vf_coef: 0.835671
  policy_kwargs:
    log_std_init: -2
    ortho_init: false
    activation_fn: ReLU
    net_arch: '${oc.create:{pi: [256, 256], vf: [256, 256]}}' # built late, so that any value can replace it
